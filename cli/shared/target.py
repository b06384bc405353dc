"""Which fleet a command acts on: the one in a directory, or the one behind a server."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import click
import typer

from covey.cli.shared.output import notify
from covey.core.errors import InputError

SERVER_HELP = "Use this console, with COVEY_TOKEN, and COVEY_CA for a private authority."
Server = Annotated[
    str | None, typer.Option("--server", envvar="COVEY_SERVER", metavar="URL", help=SERVER_HELP)
]
F = TypeVar("F", bound=Callable[..., Any])
_RANKS = {"COMMANDLINE": 2, "ENVIRONMENT": 1}


def chosen_server(context: click.Context) -> str | None:
    """An option beats a variable. A tie is refused, lest a command reach the wrong fleet."""
    if not (server := context.params["server"]):
        return None
    if _rank(context, "fleet") == _rank(context, "server"):
        raise InputError(
            "both a fleet directory and a server are given; choose --fleet or --server"
        )
    return server if _rank(context, "server") > _rank(context, "fleet") else None


def local_only(reason: str) -> Callable[[F], F]:
    """Say why a command with `--fleet` has no `--server`, as in "it needs the offline keys"."""

    def mark(function: F) -> F:
        vars(function)["local_reason"] = reason
        return function

    return mark


def refuse_servers(command: click.Command) -> None:
    """Make each command that has `--fleet` but no `--server` refuse a server, and say why."""
    for subcommand in getattr(command, "commands", {}).values():
        refuse_servers(subcommand)
    flags = {flag for parameter in command.params for flag in parameter.opts}
    if "--fleet" not in flags or "--server" in flags or not (run := command.callback):
        return
    reason = getattr(run, "local_reason", "it needs the fleet's own files")

    def guarded(server: str | None, **given: Any) -> None:
        context = click.get_current_context()
        if server and _rank(context, "server") >= _rank(context, "fleet"):
            cause = f"this command cannot use a server, since {reason}"
            is_fleet = Path(given["fleet"] or "", "fleet.toml").exists()
            if is_fleet or _rank(context, "server") == _RANKS["COMMANDLINE"]:
                raise InputError(f"{cause}; give --fleet DIR, and no --server")
            notify("note", f"COVEY_SERVER is ignored: {cause}")  # there is no fleet here to mistake
        run(**given)

    text = f"Refused, since {reason}."
    option = click.Option(["--server"], envvar="COVEY_SERVER", metavar="URL", help=text)
    command.params.append(option)
    command.callback = guarded


def _rank(context: click.Context, parameter: str) -> int:
    source = context.get_parameter_source(parameter)
    return _RANKS.get(source.name, 0) if source else 0
