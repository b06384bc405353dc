"""Print results, messages and progress."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from covey.core.text.names import shown

if TYPE_CHECKING:
    from covey.core.system.progress import Progress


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
