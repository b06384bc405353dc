"""What every command shares: options, progress and printing."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
By = Annotated[
    str | None, typer.Option(metavar="NAME", help="You, for the ledger. By default your login.")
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
    """Print labels and their values in two columns."""
    _print_columns((label, str(value)) for label, value in rows)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    _print_columns([header, *rows])


def _print_columns(rows: Iterable[Sequence[object]]) -> None:
    """Cells are never read as markup, cut or wrapped, so that a script can read each row."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2, 0, 0))
    for row in rows:
        grid.add_row(*(Text("-" if cell is None else _printable(cell)) for cell in row))
    unbounded = Console(width=sys.maxsize, height=1)  # a dumb terminal ignores a width alone
    for line in unbounded.render_lines(grid, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def answer(as_json: bool, fields: object, text: str) -> None:
    print(json.dumps(fields, default=str) if as_json else _printable(text))


def tell(kind: str, message: object) -> None:
    print(f"{kind}: {_printable(message)}", file=sys.stderr)


def _printable(text: object) -> str:
    """A name from a user's file must not be able to drive the terminal."""
    return shown(str(text))


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """Draw a bar for each label on standard error. A log gets a line for each quarter instead."""
    from rich import progress
    from rich.console import Console

    if not sys.stderr.isatty():  # rich would print nothing until the work ends
        quarters: dict[str, int] = {}

        def log(label: str, done: int, total: int) -> None:
            quarter = 4 * done // max(total, 1)
            if quarters.get(label) != quarter:
                quarters[label] = quarter
                tell(_printable(label), f"{done} of {total}")

        yield log
        return
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(" of "),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}
    with ExitStack() as display:

        def draw(label: str, done: int, total: int) -> None:
            if not tasks:  # an empty display would still print a line
                display.enter_context(bars)
            if label not in tasks:
                tasks[label] = bars.add_task(_printable(label))
            bars.update(tasks[label], completed=done, total=total)

        yield draw
