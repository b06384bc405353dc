"""covey init, covey serve and covey doctor."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.shared.options import Episodes, FleetFolder, Json, Subjects
from covey.cli.shared.output import emit, progress_bars, report_checks, warn
from covey.cli.shared.signing import NO_PASSPHRASE, PassphraseFile, new_passphrase
from covey.cli.shared.target import local_only
from covey.core.errors import InputError

if TYPE_CHECKING:
    from covey.server.fleet import Fleet


Address = Annotated[str, typer.Option(metavar="HOST:PORT", help="That robots will dial.")]
Hardware = Annotated[
    list[str] | None, typer.Option(metavar="MODEL", help="Each model that the fleet has.")
]
Database = Annotated[str | None, typer.Option(metavar="URL", help="On PostgreSQL.")]
Store = Annotated[str | None, typer.Option(metavar="URL", help="On S3.")]
ADDRESS = "127.0.0.1:8470"


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    address: Address = ADDRESS,
    simulated_as: Annotated[
        str | None,
        typer.Option(
            metavar="ROBOT", help="An installed robot, or a robot's folder. [default: quadruped]"
        ),
    ] = None,
    dataset: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Fit the first policy to this LeRobot dataset instead."),
    ] = None,
    episodes: Episodes = None,
    subject: Subjects = None,
    hardware: Hardware = None,
    database: Database = None,
    store: Store = None,
    passphrase_file: PassphraseFile = None,
    as_json: Json = False,
) -> None:
    """Make a fleet from a simulated robot or a dataset. For your own policy, see `policy adopt`."""
    from covey.server import founding
    from covey.server.public import datasets

    if dataset and simulated_as:
        raise InputError(
            "give --dataset or --simulated-as; a simulated fleet takes a dataset afterwards, "
            "with `covey public add`"
        )
    if not dataset and (subject or episodes is not None):
        raise InputError("--episodes and --subject go with --dataset")
    new = datasets.prepare(dataset, episodes=episodes, subjects=subject or ()) if dataset else None
    if new:
        warn(*new.warnings)
    passphrase = new_passphrase(passphrase_file)
    with progress_bars() as progress:
        fleet = founding.init(
            folder,
            address=address,
            simulated_as=simulated_as,
            hardware=hardware or (),
            database=database,
            store=store,
            passphrase=passphrase,
            dataset=new,
            progress=progress,
        )
    report_founded(fleet, passphrase, as_json, public_episodes=len(new.episodes) if new else 0)


def report_founded(fleet: "Fleet", passphrase: str | None, as_json: bool, **more: object) -> None:
    from covey.server.signing.keys import OFFLINE_KEYS

    keys = fleet.path / OFFLINE_KEYS
    if not passphrase:
        warn(f"each key in {keys} has {NO_PASSPHRASE}")
    rows = {
        "Fleet": fleet.path,
        "Robots dial": fleet.settings.address,
        "Offline keys": f"{keys} signs releases; move it off this machine",
    }
    if not fleet.settings.is_trial:
        rows["First"] = f"covey release move-keys SAFE --fleet {fleet.path}"
    rows["Next"] = f"covey serve --fleet {fleet.path}"
    emit(as_json, _addresses(fleet) | {"offline_keys": keys} | more, rows)


@local_only("it is the server")
def serve(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Run the server until Ctrl-C. The log goes to standard error, as JSON lines."""
    from covey.core.system import processes, service_log

    stop = processes.until_signalled()
    from covey.server.service import supervisor

    def ready(fleet: "Fleet") -> None:
        settings = fleet.settings
        text = (
            f"Serving robots on {settings.listening}; health at http://{settings.monitor}/healthz"
        )
        if settings.console.enabled:
            text += f"; console at {settings.console.origin}"
        emit(as_json, _addresses(fleet), text)
        sys.stdout.flush()

    service_log.start("supervisor")
    supervisor.serve(fleet, stop, ready)


@local_only("it checks this machine's files")
def doctor(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A fleet's or a robot's directory.")
    ] = None,
    fleet: Annotated[Path | None, typer.Option(envvar="COVEY_FLEET", metavar="DIR")] = None,
    robot: Annotated[
        Path | None, typer.Option("--dir", envvar="COVEY_ROBOT", metavar="DIR")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a server's or a robot's set-up. The status is 1 if a check fails."""
    path = folder or robot or fleet or Path()
    if (path / "robot.toml").exists():
        from covey.client.doctor import examine
    elif (path / "fleet.toml").exists():
        from covey.server.doctor import examine
    else:
        raise InputError(f"{path}: it has no fleet.toml and no robot.toml; name a folder that does")
    report_checks(as_json, examine(path), "passed")


def _addresses(fleet: "Fleet") -> dict[str, object]:
    settings = fleet.settings
    fields = {"fleet": fleet.path, "address": settings.address, "monitor": settings.monitor}
    if settings.console.enabled:
        fields["console"] = settings.console.origin
    return fields
