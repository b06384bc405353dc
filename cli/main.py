"""The `covey` command. Commands import what they need when they run, so that help is quick."""

import io
import sys
from typing import Annotated

import typer

from covey.cli import (
    alerts,
    backup,
    clips,
    consent,
    demo,
    erasure,
    events,
    fleet,
    jobs,
    ledger,
    logs,
    policy,
    privacy,
    public,
    redact,
    refine,
    release,
    replay,
    report,
    robot,
    rollout,
    server,
    sim,
    simulate,
    subject,
    sweep,
    train,
    user,
    validate,
)
from covey.cli.console import tell, with_ray_address
from covey.core.errors import InputError, RefusedError

typer.core.HAS_RICH = False  # or plain help has a backslash before each [default]
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(simulate.simulate)
app.command()(sweep.sweep)
app.command()(validate.validate)
app.command()(jobs.evaluate)
app.command()(jobs.ask)
app.command()(server.init)
app.command()(server.serve)
app.command()(server.doctor)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(alerts.alerts)
app.command()(logs.inspect)
app.command("import")(logs.import_log)
app.command()(events.events)
app.command()(redact.redact)
app.command()(replay.identify)
app.command()(replay.replay)
app.command()(refine.refine)
app.add_typer(redact.models_app, name="models")
app.add_typer(fleet.app, name="fleet")
app.add_typer(user.app, name="user")
app.add_typer(robot.app, name="robot")
app.add_typer(train.app, name="train")
app.add_typer(validate.dossier_app, name="dossier")
app.add_typer(clips.app, name="clips")
app.add_typer(clips.dataset_app, name="dataset")
app.add_typer(public.app, name="public")
app.add_typer(release.app, name="release")
app.add_typer(rollout.app, name="rollout")
app.add_typer(consent.app, name="consent")
app.add_typer(erasure.app, name="erasure")
app.add_typer(subject.app, name="subject")
app.add_typer(subject.hold_app, name="hold")
app.add_typer(policy.app, name="policy")
app.add_typer(privacy.app, name="privacy")
app.add_typer(ledger.app, name="ledger")
app.add_typer(report.app, name="report")
app.add_typer(sim.app, name="sim")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("covey"))
        raise typer.Exit


@app.callback()
def covey(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Improve a robot fleet's control policy without collecting what the robots saw."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    try:
        app(with_ray_address(sys.argv[1:]))
    except RefusedError as error:
        tell("refused", error)
        sys.exit(1)
    except InputError as error:
        tell("error", error)
        sys.exit(2)
    except OSError as error:
        tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        sys.exit(2)
