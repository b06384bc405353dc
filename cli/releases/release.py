"""covey release."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.releases import keys
from covey.cli.shared.derived import add_commands
from covey.cli.shared.options import FleetFolder, Json
from covey.cli.shared.output import Rows, emit, json_fields, warn
from covey.cli.shared.signing import Root, Signer, signing_command, trusted_root
from covey.cli.shared.target import local_only
from covey.core import release_file
from covey.core.policy.spend import Composed
from covey.core.release_file import VerifiedRelease
from covey.privacy.dp.composition import of_manifest
from covey.server import candidates, releases
from covey.server.api.caller import Caller
from covey.server.api.operations import releases as operations
from covey.server.signing import upkeep
from covey.server.signing.drafts import DraftStatus

app = typer.Typer()
add_commands(app, "release", operations)
app.add_typer(keys.app)
_MOST = 2**31 - 1


@app.command()
@signing_command
def create(
    signer: Signer,
    source: Annotated[str, typer.Argument(metavar="RUN|FILE.onnx")],
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Sign it despite its gates.")
    ] = None,
    shadow_only: Annotated[
        bool, typer.Option("--shadow-only", help="It needs no gates, and may only propose.")
    ] = False,
) -> None:
    """Sign a run's policy for the robots that it was trained for, or a file for the whole fleet."""
    version = candidates.release_run_or_file(
        signer.fleet, source, override=override, shadow_only=shadow_only, keys=signer.keys
    ).version
    release = operations.show_release(Caller(signer.fleet), operations.ReleaseId(version=version))
    signed = release.state == "signed"
    text = f"Signed release {version}. Next: covey rollout start {version}"
    if not signed and (waiting := upkeep.status(signer.fleet).pending):
        text = f"Drafted release {version}. {_next_step(waiting)}"
    fields = json_fields(release, signed=signed)
    emit(signer.as_json, fields, f"{text}\nPrivacy: {release.composed_privacy}")


@app.command()
@signing_command
def revoke(
    signer: Signer,
    versions: Annotated[list[int], typer.Argument(metavar="VERSION...", min=1, max=_MOST)],
    reason: Annotated[str, typer.Option(help="For the ledger. Name no person.")],
    stop_robots: Annotated[
        bool, typer.Option("--stop-robots", help="Even if that leaves robots with no policy.")
    ] = False,
    keep_descendants: Annotated[
        bool, typer.Option("--keep-descendants", help="Spare the releases that descend from them.")
    ] = False,
) -> None:
    """Bar releases from every robot for good, with their descendants and those of the same file."""
    earlier = releases.revoked_versions(signer.fleet)
    waiting = releases.revoke(
        signer.fleet,
        versions,
        reason,
        keys=signer.keys,
        stop_robots=stop_robots,
        keep_descendants=keep_descendants,
    )
    revoked = sorted({*versions, *(releases.revoked_versions(signer.fleet) - earlier)})
    named = ", ".join(map(str, revoked))
    text = f"Revoked: {named}. Robots bar them when they next check in"
    if waiting:
        text = f"No longer assigned, but robots keep them as a fallback: {named}. "
        text += _next_step(waiting)
    emit(signer.as_json, {"revoked": revoked, "signed": not waiting}, text)
    if waiting and not signer.draft:
        raise typer.Exit(1)


@app.command()
@local_only("it must check the file without trusting a server")
def verify(
    file: Annotated[Path, typer.Argument(help="From `export`.")],
    root: Root = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check an exported release, with no server. The status is 1 if it does not verify."""
    verified = release_file.verify(file, trusted_root(fleet, root))
    if verified.expires < datetime.now(UTC):
        warn(f"its approval ended on {verified.expires:%F}; export it again")
    composed = of_manifest(verified.manifest)
    emit(as_json, json_fields(verified, composed_privacy=composed), _described(verified, composed))


def _next_step(waiting: DraftStatus) -> str:
    return f"It needs {' and '.join(waiting.missing)}. Next: covey release sign"


def _described(verified: VerifiedRelease, composed: Composed) -> Rows:
    manifest, evidence = verified.manifest, verified.manifest.evidence
    earlier = [str(spend or "no privacy") for spend in manifest.ancestors_privacy]
    gates = "none ran"
    if evidence:
        gates = f"{sum(evidence.gates.values())} of {len(evidence.gates)} passed"
    if manifest.overridden:
        gates += "; overridden"
    if manifest.shadow_only:
        gates += "; shadow only"
    tested = (
        "passed its self-test" if verified.self_tested else "is encrypted, and is what was signed"
    )
    return [
        ("Release", f"{manifest.version}, of {manifest.day}, for {', '.join(manifest.hardware)}"),
        ("Parent", manifest.parent or "none"),
        ("Policy", f"{manifest.policy_sha256} {tested}"),
        ("Joints", manifest.servos),
        ("Gates", gates),
        ("Rests on", evidence.rests_on if evidence else "no validation"),
        ("Privacy", manifest.privacy or "no private training made it"),
        ("Its ancestors'", "; ".join(earlier) or "none had federated training"),
        ("All together", composed),
        ("Clips", manifest.clips_use),
        ("Signed by", ", ".join(keyid[:16] for keyid in verified.signed_by)),
        ("Root", verified.root),
        ("Not shown", "whether it was revoked after it was exported"),
    ]
