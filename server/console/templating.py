"""Jinja, with escaping always on, and the few filters that pages share."""

from datetime import UTC, date, datetime
from pathlib import Path
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_NOTHING = "\N{EN DASH}"


def link(path: str, /, **query: object) -> str:
    """Names go in the query, where any text is safe."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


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


TEMPLATES.globals["link"] = link
TEMPLATES.filters |= {"when": _when, "percent": _percent, "number": _number, "sentence": _sentence}
