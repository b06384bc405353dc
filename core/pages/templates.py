"""The one Jinja environment. It escapes every value, and fails on a name that it was not given.

A standalone report extends `standalone.html`, which gives it a head and styles and loads nothing.
"""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_NOTHING = "\N{EN DASH}"


def render(template: Path, values: Mapping[str, object]) -> str:
    """Fill in a template file."""
    return in_folder(template.parent).get_template(template.name).render(values)


@cache
def in_folder(folder: Path) -> Environment:
    """The environment, with this folder's templates beside the shared ones."""
    return _ENVIRONMENT.overlay(loader=FileSystemLoader([folder, Path(__file__).parent]))


def _when(time: date | None) -> str:
    if isinstance(time, datetime):
        return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    return time.isoformat() if time else _NOTHING


def _percent(share: float | None, places: int = 0) -> str:
    return _NOTHING if share is None else f"{share:.{places}%}"


def _number(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"


def _sentence(text: object) -> str:
    return str(text)[:1].upper() + str(text)[1:]


_ENVIRONMENT = Environment(
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update(
    when=_when, percent=_percent, number=_number, sentence=_sentence, g="{:.4g}".format
)
