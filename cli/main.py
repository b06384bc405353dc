"""The `covey` command. Commands import what they need when they run, so that help is quick."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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


def _with_home_expanded(arguments: list[str]) -> list[str]:
    """No shell expands the `~` of `--out=~/file`, or of a variable that a unit file sets."""

    def expanded(text: str) -> str:
        return os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111

    for name in "COVEY_FLEET", "COVEY_ROBOT", "COVEY_MODELS", "COVEY_CA", "COVEY_ISAACLAB":
        if name in os.environ:
            os.environ[name] = expanded(os.environ[name])
    parts = (text.partition("=") if text.startswith("--") else ("", "", text) for text in arguments)
    return [option + sign + expanded(value) for option, sign, value in parts]


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end a command as Ctrl-C does, so that it deletes its temporary files."""
    received: list[int] = []
    command = os.getpid()

    def interrupt(number: int, _: object) -> None:
        if os.getpid() != command:  # a forked worker must not clean up for its parent
            os._exit(128 + number)
        if not received:  # `timeout` sends two, and the second must not cut the cleaning short
            received.append(number)
            raise KeyboardInterrupt

    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is interrupt:
                signal.signal(number, signal.SIG_DFL)
        if received:
            sys.exit(128 + received[0])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    try:
        with _interrupted_by_signals():
            app(with_ray_address(_with_home_expanded(sys.argv[1:])))
    except RefusedError as error:
        tell("refused", error)
        sys.exit(1)
    except InputError as error:
        tell("error", error)
        sys.exit(2)
    except OSError as error:
        tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        sys.exit(2)
