"""The options that several commands have."""

import tomllib
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.core.errors import InputError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
FleetFolder = Annotated[
    Path, typer.Option("--fleet", envvar="COVEY_FLEET", metavar="DIR", help="The fleet directory.")
]
RobotFolder = Annotated[
    Path, typer.Option("--dir", envvar="COVEY_ROBOT", metavar="DIR", help="The robot directory.")
]
ByOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="You, for the ledger. By default your login.")
]
OutFile = Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="A new file.")]
OutFolder = Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")]
Seed = Annotated[
    int | None,
    typer.Option(min=0, max=2**32 - 1, help="Make the run repeatable, privacy noise included."),
]
Episodes = Annotated[
    str | None,
    typer.Option(metavar="NUMBERS", help="Such as 0-4,9, by episode_index. All, if left out."),
]
Subjects = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Who demonstrated, for erasure. Repeat it for several."),
]
Dataset = Annotated[
    Path, typer.Argument(metavar="DATASET", help="A LeRobot v2 or v3 dataset. It is copied.")
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="[ADDRESS]", help="Run on Ray: a new local one, or HOST:PORT."),
]


def with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one."""
    pairs = zip(arguments, [*arguments[1:], "-"], strict=False)
    return [
        "--ray=local"
        if word == "--ray" and (following.startswith("-") or following.endswith((".toml", ".onnx")))
        else word
        for word, following in pairs
    ]


def unused_folder(name: str) -> Path:
    """`name`, or `name-2` and so on, so that a second run loses nothing."""
    paths = (Path(name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def plugin_options(pairs: list[str]) -> dict[str, Any]:
    """The values of `--option KEY=VALUE`, which are written as in TOML."""
    try:
        return tomllib.loads("\n".join(pairs))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--option takes KEY=VALUE, with text in quotes: {error}") from None
