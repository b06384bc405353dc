"""Write the references of commands, settings and what leaves a robot from the code.

`make docs` runs this.
"""

import inspect
import json
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from covey.cli.main import app
from covey.cli.shared.target import SERVER_HELP
from covey.client.settings import RobotSettings
from covey.core.importing.mapping import Map
from covey.core.policy.contract import PolicyContract
from covey.core.protocol import declared
from covey.lab.simulate.settings import Simulation
from covey.server.settings import FleetSettings
from covey.server.training.run_file import RunFile
from covey.simulation.described.description import Description

_MADE = "Generated from the code by `make docs`."
_COMMON = {"--fleet", "--dir", "--json", "--help"}
_FILES: dict[str, tuple[type[BaseModel], str]] = {
    "fleet.toml": (FleetSettings, "The server reads it when it starts. See [the fleet](fleet.md)."),
    "robot.toml": (RobotSettings, "See [the fleet](fleet.md) and [clips](clips.md)."),
    "A run file": (RunFile, "See [training](training.md)."),
    "A run file's [simulation] table": (Simulation, "See [training](training.md)."),
    "map.toml": (Map, "See [importing](importing.md)."),
    "description.toml": (
        Description,
        "See [your robot](your-robot.md). A command may be its `ranges`, and a clock its `hz`.",
    ),
    "A contract": (
        PolicyContract,
        "The `[contract]` of a description, or a file of its own. A term may give its `size` in "
        "place of a list of offsets. See [your robot](your-robot.md#the-contract).",
    ),
}
_LEAVES = "| Message | What it tells | Consent | Protection |\n|---|---|---|---|\n"
_WORDS = {bool: "true or false", int: "whole number", float: "number", str: "text", Path: "path"}
_BOUNDS = {"gt": "above", "ge": "from", "lt": "below", "le": "up to"}


def pages() -> dict[str, str]:
    intro = (
        f"{_MADE} Commands on a fleet take `--fleet DIR`, those on a robot `--dir DIR`, and nearly "
        "all `--json`. Those on a fleet take `--server URL` instead, unless it is listed as "
        "refused. See [scripting](scripting.md)."
    )
    commands = ["# Commands", "", intro, *_commands(typer.main.get_command(app), "covey")]
    settings = ["# Settings", "", f"{_MADE} An unknown key is an error."]
    for name, (model, see) in _FILES.items():
        settings += [
            "",
            f"## {name}",
            "",
            see,
            "",
            "| Key | Takes | Default | |",
            "|---|---|---|---|",
        ]
        settings += _keys(model, "")
    return {
        "commands.md": "\n".join(commands) + "\n",
        "settings.md": "\n".join(settings) + "\n",
        "threat-model.md": _threat_model(),
    }


def _threat_model() -> str:
    """The page as it is, with its first table made anew."""
    rows = []
    for name, item, needs in declared.items():
        consent = " or ".join(f"`{purpose}`" for purpose in sorted(needs)) or "None"
        what, protection = item.text[0].upper() + item.text[1:], declared.MESSAGES[name].protection
        rows.append(f"| `{name}` | {what} | {consent} | {protection} |\n")
    page = Path(__file__).with_name("threat-model.md").read_text()
    before, _, rest = page.partition(_LEAVES)
    return before + _LEAVES + "".join(rows) + rest[rest.index("\n\n") + 1 :]


def _commands(command: Any, name: str) -> Iterator[str]:
    if children := getattr(command, "commands", None):
        for child, subcommand in children.items():
            yield from _commands(subcommand, f"{name} {child}")
        return
    context = click.Context(command)
    arguments = [
        param.make_metavar(context)
        for param in command.params
        if param.param_type_name == "argument"
    ]
    yield from ("", f"### `{' '.join([name, *arguments])}`", "", " ".join(command.help.split()))
    records = [
        param.get_help_record(context)
        for param in command.params
        if not _COMMON & set(param.opts) and param.help != SERVER_HELP
    ]
    rows = [
        record
        for record in records
        if record and (record[0].startswith("-") or record[1][:1] not in "[")
    ]
    if rows:
        yield from ("", "| | |", "|---|---|")
        yield from (f"| `{_cell(option)}` | {_cell(text)} |" for option, text in rows)


def _keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    source = "".join(
        inspect.getsource(base) for base in model.__mro__ if base.__module__.startswith("covey")
    )
    tables = []
    for name, field in model.model_fields.items():
        if name == "format":
            continue
        key = prefix + (field.alias or name)
        declared = re.search(rf"^    {name}: .*(?:\n {{8}}.*|\n    \).*)*", source, re.MULTILINE)
        remark = " ".join(re.findall("  # (.*)", declared[0])) if declared else ""
        if (inner := _model_in(field.annotation)) and inner is not model:
            named = ".NAME" if get_origin(field.annotation) is dict else ""
            tables.append((f"{key}{named}", inner, remark or (inner.__doc__ or "").split("\n")[0]))
        else:
            yield f"| `{key}` | {_cell(_takes(field))} | {_default(field)} | {_cell(remark)} |"
    for key, inner, remark in tables:
        yield f"| **`[{key}]`** | | | {_cell(remark)} |"
        if inner is not PolicyContract:  # it has a section of its own
            yield from _keys(inner, f"{key}.")


def _model_in(kind: Any) -> type[BaseModel] | None:
    if inspect.isclass(kind) and not get_origin(kind) and issubclass(kind, BaseModel):
        return kind
    return next(filter(None, map(_model_in, get_args(kind))), None)


def _takes(field: FieldInfo) -> str:
    bounds = [
        f"{word} {getattr(constraint, name):,g}"
        for constraint in field.metadata
        for name, word in _BOUNDS.items()
        if hasattr(constraint, name)
    ]
    return " ".join([_words(field.annotation), *bounds])


def _words(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _words(parts[0])
    if origin in (Union, UnionType):
        return " or ".join(_words(part) for part in parts if part is not NoneType)
    if origin is Literal or (inspect.isclass(kind) and issubclass(kind, Enum)):
        return ", ".join(f"`{choice}`" for choice in parts or kind)
    if origin:
        return f"table of {_words(parts[1])}" if origin is dict else f"list of {_words(parts[0])}"
    return _WORDS.get(kind, "value")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return "" if value in (None, [], {}, "") else f"`{_cell(json.dumps(value))}`"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text)
