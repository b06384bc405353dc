"""covey release and covey rollout."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, table

if TYPE_CHECKING:
    from covey.server.fleet import Fleet

app = typer.Typer(help="Sign trained policies.", no_args_is_help=True)
rollout_app = typer.Typer(help="Roll a release out in stages.", no_args_is_help=True)

Keys = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The offline keys. [default: FLEET/offline-keys]")
]


@app.command()
def create(
    run: Annotated[int, typer.Argument(metavar="RUN")],
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Sign it despite its gates.")
    ] = None,
    keys: Keys = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Sign a run's policy, for the robots that it was trained for."""
    from covey.server import candidates

    manifest = candidates.release(_with_keys(fleet, keys), run, override=override)
    text = f"Signed release {manifest.version}. Next: covey rollout start {manifest.version}"
    answer(as_json, manifest.model_dump(mode="json"), text)


@app.command("list")
def list_releases(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show every release."""
    from covey.server import releases
    from covey.server.fleet import Fleet

    with Fleet(fleet).reading() as connection:
        found = releases.listed(connection)
        selections = [releases.selection_of(connection, each.version) for each in found]
    pairs = list(zip(found, selections, strict=True))
    if as_json:
        rows = [each.model_dump(mode="json") | {"selection": dict(its)} for each, its in pairs]
        print(json.dumps({"releases": rows}))
        return
    table(
        ("RELEASE", "PARENT", "DAY", "FOR", "PRIVACY"),
        ((each.version, each.parent, each.day, its, each.privacy) for each, its in pairs),
    )


@app.command()
def delegate(
    revoke: Annotated[bool, typer.Option("--revoke", help="Delete the server's copy.")] = False,
    keys: Keys = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Give the server the release key, so that its schedule signs what passes the gates."""
    from covey.server import releases

    releases.delegate(_with_keys(fleet, keys), revoke=revoke)
    text = f"The server {'no longer ' * revoke}holds the release key"
    answer(as_json, {"delegated": not revoke}, text)


@rollout_app.command()
def start(
    version: Annotated[int, typer.Argument(min=1, max=2**31 - 1)],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Give a release to its canaries. The server takes it on from there, or back."""
    from covey.server import rollout
    from covey.server.fleet import Fleet

    step = rollout.start(Fleet(fleet), version)
    text = f"Release {version} is in {step.stage}, on {step.robots} robots"
    answer(as_json, step.model_dump(mode="json"), text)


@rollout_app.command()
def status(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show each stage that a release has entered, and why."""
    from covey.server import rollout
    from covey.server.fleet import Fleet

    with Fleet(fleet).reading() as connection:
        steps = rollout.timeline(connection)
    if as_json:
        print(json.dumps({"stages": [each.model_dump(mode="json") for each in steps]}))
        return
    table(
        ("TIME (UTC)", "RELEASE", "STAGE", "ROBOTS", "REASON"),
        (
            (f"{each.time:%F %R}", each.version, each.stage, each.robots, each.reason)
            for each in steps
        ),
    )


def _with_keys(fleet: Path, keys: Path | None) -> "Fleet":
    from covey.server.fleet import OFFLINE_KEYS, Fleet

    return Fleet(fleet, offline=keys or fleet / OFFLINE_KEYS)
