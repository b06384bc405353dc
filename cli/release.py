"""covey release."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli import signing
from covey.cli.console import FleetFolder, Json, answer, show, tell
from covey.cli.derived import add_commands
from covey.cli.signing import Keys, LeaveUnsigned, PassphraseFile, Root, keyring
from covey.cli.target import local_only
from covey.server.api.operations import releases as release_operations

if TYPE_CHECKING:
    from covey.core.policy.spend import Composed
    from covey.core.release_file import VerifiedRelease

app = typer.Typer(help="Sign policies, and look after the keys.", no_args_is_help=True)
_MOST = 2**31 - 1


@app.command()
@local_only(signing.NEEDS_KEYS)
def create(
    source: Annotated[str, typer.Argument(metavar="RUN|FILE.onnx")],
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Sign it despite its gates.")
    ] = None,
    shadow_only: Annotated[
        bool, typer.Option("--shadow-only", help="It needs no gates, and may only propose.")
    ] = False,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    draft: LeaveUnsigned = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Sign a run's policy for the robots that it was trained for, or a file for the whole fleet."""
    from covey.server import candidates
    from covey.server.fleet import Fleet
    from covey.server.lineage import Ancestry
    from covey.server.runs import accountant
    from covey.server.signing import catalogue, upkeep

    ring, opened = keyring(fleet, keys, passphrase_file, draft), Fleet(fleet)
    manifest = candidates.release_run_or_file(
        opened, source, override=override, shadow_only=shadow_only, keys=ring
    )
    text = f"Signed release {manifest.version}. Next: covey rollout start {manifest.version}"
    with opened.reading() as connection:
        signed = catalogue.states(connection)[manifest.version] == "signed"
        composed = accountant.of_policy(Ancestry(connection), manifest.policy_sha256)
    if not signed and (waiting := upkeep.status(opened).pending):
        text = f"Drafted release {manifest.version}. {signing.next_step(waiting)}"
    facts = {"signed": signed, "composed_privacy": dict(composed)}
    answer(as_json, manifest.model_dump(mode="json") | facts, f"{text}\nPrivacy: {composed}")


add_commands(app, "release", release_operations)


@app.command()
@local_only(signing.NEEDS_KEYS)
def revoke(
    versions: Annotated[list[int], typer.Argument(metavar="VERSION...", min=1, max=_MOST)],
    reason: Annotated[str, typer.Option(help="For the ledger. Name no person.")],
    stop_robots: Annotated[
        bool, typer.Option("--stop-robots", help="Even if that leaves robots with no policy.")
    ] = False,
    keep_descendants: Annotated[
        bool, typer.Option("--keep-descendants", help="Spare the releases that descend from them.")
    ] = False,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    draft: LeaveUnsigned = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Bar releases from every robot for good, with their descendants and those of the same file."""
    from covey.server import releases
    from covey.server.fleet import Fleet
    from covey.server.signing import catalogue

    ring = keyring(fleet, keys, passphrase_file, draft)
    opened = Fleet(fleet)
    with opened.reading() as connection:
        earlier = catalogue.revoked(connection)
    waiting = releases.revoke(
        opened,
        versions,
        reason,
        keys=ring,
        stop_robots=stop_robots,
        keep_descendants=keep_descendants,
    )
    with opened.reading() as connection:
        revoked = sorted({*versions, *(catalogue.revoked(connection).keys() - earlier.keys())})
    named = ", ".join(map(str, revoked))
    text = f"Revoked: {named}. Robots bar them when they next check in"
    if waiting:
        text = f"No longer assigned, but robots keep them as a fallback: {named}. "
        text += signing.next_step(waiting)
    answer(as_json, {"revoked": revoked, "signed": not waiting}, text)
    raise typer.Exit(bool(waiting) and not draft)


@app.command()
def export(
    version: Annotated[int, typer.Argument(min=1, max=_MOST)],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")],
    with_key: Annotated[
        bool, typer.Option("--with-key", help="Whoever has the file can then read the policy.")
    ] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write a release, with the signatures that approve it, to one file."""
    from covey.server import releases
    from covey.server.fleet import Fleet

    root = releases.export(Fleet(fleet), version, out, with_key=with_key).root
    text = f"Wrote {out}. Check it with: covey release verify {out} --root {root}"
    answer(as_json, {"file": out, "version": version, "root": root}, text)


@app.command()
def verify(
    file: Annotated[Path, typer.Argument(help="From `export`.")],
    root: Root = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check an exported release, with no server. The status is 1 if it does not verify."""
    from datetime import UTC, datetime

    from covey.core import release_file
    from covey.privacy.dp.composition import of_manifest

    found = release_file.verify(file, signing.trusted_root(fleet, root))
    if found.expires < datetime.now(UTC):
        tell("warning", f"its approval ended on {found.expires:%F}; export it again")
    composed = of_manifest(found.manifest)
    if as_json:
        print(json.dumps(found.model_dump(mode="json") | {"composed_privacy": dict(composed)}))
    else:
        show(_described(found, composed))


def _described(found: "VerifiedRelease", composed: "Composed") -> list[tuple[str, object]]:
    manifest, evidence = found.manifest, found.manifest.evidence
    earlier = [str(spend or "no privacy") for spend in manifest.ancestors_privacy]
    gates = "none ran"
    if evidence:
        gates = f"{sum(evidence.gates.values())} of {len(evidence.gates)} passed"
    tested = "passed its self-test" if found.self_tested else "is encrypted, and is what was signed"
    return [
        ("Release", f"{manifest.version}, of {manifest.day}, for {', '.join(manifest.hardware)}"),
        ("Parent", manifest.parent or "none"),
        ("Policy", f"{manifest.policy_sha256} {tested}"),
        (
            "Gates",
            gates + "; overridden" * manifest.overridden + "; shadow only" * manifest.shadow_only,
        ),
        ("Rests on", evidence.rests_on if evidence else "no validation"),
        ("Privacy", manifest.privacy or "no private training made it"),
        ("Its ancestors'", "; ".join(earlier) or "none had federated training"),
        ("All together", composed),
        ("Clips", manifest.clips_use),
        ("Signed by", f"{', '.join(keyid[:16] for keyid in found.signed_by)}"),
        ("Root", found.root),
        ("Not shown", "whether it was revoked after it was exported"),
    ]


for _command in signing.COMMANDS:
    app.command(_command.__name__.removesuffix("_").replace("_", "-"))(_command)
