"""The `covey` command. A command's module is loaded only when it is used, so help is quick."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Annotated, Any

import click
import typer
from typer.core import TyperGroup

from covey.cli.shared.options import with_ray_address
from covey.cli.shared.output import notify
from covey.cli.shared.target import refuse_servers
from covey.core.errors import InputError, RefusedError

# For each name, what to load and its summary. That is a Typer or a function in this package, or the
# name of a module of operations whose commands are all derived.
SECTIONS = {
    "Try it": {
        "demo": ("try_it.demo:demo", "Run the whole loop on a virtual fleet."),
        "simulate": ("try_it.simulate:simulate", "Train on a virtual fleet."),
        "sweep": ("try_it.sweep:sweep", "Compare settings over many simulated runs."),
        "sim": ("try_it.sim:app", "Work with a simulated robot."),
    },
    "Set up a fleet": {
        "init": ("setup.server:init", "Create a fleet directory."),
        "policy": ("setup.policy:app", "Bring your own policy, and take one back."),
        "serve": ("setup.server:serve", "Run the server."),
        "fleet": ("setup.fleet:app", "Invite, list, move, isolate, revoke and retire robots."),
        "user": ("users", "Manage who may use the console and its API."),
        "doctor": ("setup.server:doctor", "Check a fleet's or a robot's setup."),
        "alerts": ("setup.alerts:alerts", "Show the alerts."),
        "backup": ("setup.backup:back_up", "Back a fleet up."),
        "restore": ("setup.backup:restore", "Restore a backup, or rehearse that."),
    },
    "On the robot": {
        "robot": ("on_robot.robot:app", "Enrol a robot, run its service, and see what it does."),
        "models": ("logs_and_clips.redact:models_app", "Get the models that redaction needs."),
    },
    "Logs and clips": {
        "inspect": ("logs_and_clips.logs:inspect", "Show what a log holds."),
        "import": ("logs_and_clips.logs:import_log", "Turn a log into a package."),
        "events": (
            "logs_and_clips.logs:events",
            "Find falls, collisions and other events in a log.",
        ),
        "redact": ("logs_and_clips.redact:redact", "Mask video, pictures, speech or text."),
        "clips": ("logs_and_clips.clips:app", "Look at the clips that robots sent."),
        "replay": (
            "logs_and_clips.replay:replay",
            "Replay a clip in simulation, and fit its physics.",
        ),
        "identify": ("logs_and_clips.logs:identify", "Fit a model of the actuators to a log."),
        "dataset": ("logs_and_clips.clips:dataset_app", "Build and export datasets of clips."),
        "public": ("logs_and_clips.public:app", "Your own demonstrations, which need no privacy."),
    },
    "Train": {
        "train": ("training.train:app", "Train on the real fleet."),
        "refine": ("training.refine:refine", "Train in simulation, in the clips' conditions."),
        "ask": ("training.jobs:ask", "Give a private statistic of the robots' episodes."),
    },
    "Validate": {
        "evaluate": (
            "training.jobs:evaluate",
            "Compare policies on the robots' episodes, privately.",
        ),
        "validate": ("validation.validate:validate", "Judge a policy by the gates."),
        "dossier": ("validation.dossier:app", "Read the evidence of past validations."),
    },
    "Release": {
        "release": ("releases.release:app", "Sign policies, and look after the keys."),
        "rollout": ("releases.rollout:app", "Roll a release out in stages."),
    },
    "Privacy and compliance": {
        "consent": ("compliance.consent:app", "Record what data subjects agree to."),
        "subject": ("compliance.subject:app", "The people whose data the fleet holds."),
        "erasure": ("compliance.erasure:app", "Subjects' requests: erasure, access, restriction."),
        "hold": ("holds", "Legal holds: keep data, and use none of it."),
        "ledger": ("compliance.ledger:app", "Export and verify the ledger."),
        "report": ("compliance.report:app", "Write reports for authorities and auditors."),
        "privacy": ("compliance.privacy:app", "Check the privacy guarantee."),
    },
}
_COMMANDS = {name: row for section in SECTIONS.values() for name, row in section.items()}


@cache
def _load(name: str) -> click.Command:
    source, summary = _COMMANDS[name]
    holder = typer.Typer(rich_markup_mode=None)
    if ":" in source:
        target = resolve_name(f"covey.cli.{source}")
    else:
        from covey.cli.shared.derived import add_commands

        target = typer.Typer()
        add_commands(target, name, resolve_name(f"covey.server.api.operations.{source}"))
    if isinstance(target, typer.Typer):
        holder.add_typer(target, name=name, help=summary, no_args_is_help=True)
    else:
        holder.command(name)(target)
    command = typer.main.get_group(holder).commands[name]
    refuse_servers(command)
    return command


class _LazyCommands(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _Root(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands()  # type: ignore[assignment]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), row[1]) for name, row in section.items()])


typer.core.HAS_RICH = False  # or plain help has a backslash before each [default]
app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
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
        notify("refused", error)
        sys.exit(1)
    except InputError as error:
        for fault in error.faults:
            notify("error", fault)
        summary = InputError("nothing was imported; correct the lines above", error.remedy)
        notify("error", summary if error.faults else error)
        sys.exit(2)
    except OSError as error:
        notify("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        sys.exit(2)
