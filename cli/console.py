"""What every command shares: options, progress and printing."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.core.text.names import shown

if TYPE_CHECKING:
    from covey.core.system.progress import Progress

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
FleetFolder = Annotated[
    Path, typer.Option("--fleet", envvar="COVEY_FLEET", metavar="DIR", help="The fleet directory.")
]
RobotFolder = Annotated[
    Path, typer.Option("--dir", envvar="COVEY_ROBOT", metavar="DIR", help="The robot directory.")
]
Seed = Annotated[
    int | None,
    typer.Option(min=0, max=2**32 - 1, help="Make the run repeatable, privacy noise included."),
]


Ray = Annotated[
    str | None,
    typer.Option(metavar="[ADDRESS]", help="Run the robots on Ray: a new local one, or HOST:PORT."),
]


def with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare --ray is given one."""
    pairs = zip(arguments, [*arguments[1:], "-"], strict=False)
    return [
        "--ray=local"
        if word == "--ray" and (then.startswith("-") or then.endswith((".toml", ".onnx")))
        else word
        for word, then in pairs
    ]


def unused_folder(name: str) -> Path:
    """`name`, or `name-2` and so on, so that a second run loses nothing."""
    paths = (Path(name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def show(rows: Iterable[tuple[str, object]]) -> None:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        print(f"{_printable(label):<{width}}  {_printable(text)}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [["-" if cell is None else _printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def answer(as_json: bool, fields: object, text: str) -> None:
    print(json.dumps(fields, default=str) if as_json else _printable(text))


def tell(kind: str, message: object) -> None:
    print(f"{kind}: {_printable(message)}", file=sys.stderr)


def _printable(text: object) -> str:
    """A name from a user's file must not be able to drive the terminal."""
    return shown(str(text))


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """Bars on a terminal, and a line for each quarter in a log."""
    from rich.console import Console
    from rich.progress import Progress, TaskID, TimeElapsedColumn

    if not sys.stderr.isatty():
        quarters: dict[str, int] = {}

        def log(label: str, done: int, total: int) -> None:
            if quarters.get(label) != (quarter := 4 * done // max(total, 1)):
                quarters[label] = quarter
                print(f"{label}: {done} of {total}", file=sys.stderr)

        yield log
        return
    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        tasks: dict[str, TaskID] = {}

        def draw(label: str, done: int, total: int) -> None:
            if label not in tasks:
                tasks[label] = bars.add_task(label)
            bars.update(tasks[label], completed=done, total=total)

        yield draw
