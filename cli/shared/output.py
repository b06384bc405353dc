"""Print results, messages and progress."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import typer

from covey.core.text.names import shown

if TYPE_CHECKING:
    from covey.core.system.checkup import CheckResult
    from covey.core.system.progress import Progress

Rows = list[tuple[str, object]]


def emit(as_json: bool, result: object, text: str | Rows | Mapping[str, object]) -> None:
    """Print a command's result as JSON, or else the line or the rows that say it to people."""
    if as_json:
        print_json(result)
    elif isinstance(text, str):
        print_line(text)
    else:
        show(text)


def print_json(result: object) -> None:
    print(json.dumps(result, default=_jsonable), flush=True)


def json_fields(result: Any, **more: object) -> dict[str, Any]:
    """A model's fields as JSON has them, and some more."""
    return dict(json.loads(result.model_dump_json()), **more)


def _jsonable(value: object) -> object:
    return json_fields(value) if hasattr(value, "model_dump_json") else str(value)


def print_line(text: object) -> None:
    print(_printable(text))


def show(rows: Rows | Mapping[str, object]) -> None:
    """Print labels and their values in two columns."""
    pairs = rows.items() if isinstance(rows, Mapping) else rows
    _print_columns((label, str(value)) for label, value in pairs)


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


def report_checks(as_json: bool, checks: Sequence["CheckResult"], json_key: str) -> None:
    """Print checks, and exit with status 1 if one failed. `json_key` says in JSON if none did."""
    passed = all(check.verdict != "failed" for check in checks)
    if as_json:
        print_json({json_key: passed, "checks": checks})
    else:
        rows = [(check.name, check.verdict, check.detail) for check in checks]
        table(("CHECK", "VERDICT", "DETAIL"), rows)
    if not passed:
        raise typer.Exit(1)


def notify(kind: str, message: object) -> None:
    """Print a message, such as a note or an error, to standard error."""
    print(f"{kind}: {_printable(message)}", file=sys.stderr)


def warn(*warnings: str) -> None:
    for warning in warnings:
        notify("warning", warning)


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
                notify(_printable(label), f"{done} of {total}")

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
