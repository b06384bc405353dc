"""What a table's time column counts in. A unit is taken only where one alone makes sense."""

import re
from datetime import UTC, datetime

import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array

PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
LAST_S = 4_102_444_800.0  # the year 2100
_FIRST_S = 946_684_800.0  # the year 2000
_LONGEST_STEP_S = 60
_SPELLINGS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "us|usecs?|micros|microseconds?|\N{MICRO SIGN}s|\N{GREEK SMALL LETTER MU}s",
    "ns": "ns|nsecs?|nanos|nanoseconds?",
}


def is_time(name: str) -> bool:
    units = "|".join(_SPELLINGS.values())
    pattern = rf"(t|(date|log|elapsed)? ?time|(time|header)? ?stamp|elapsed)( ?({units}))?|seconds"
    return re.fullmatch(pattern, _words(name)) is not None


def unit_of(name: str, times: Array, source: object) -> str:
    """From the column's name, or else from its first values."""
    for unit, spellings in _SPELLINGS.items():
        if re.fullmatch(rf"(.* )?({spellings})", _words(name)):
            return unit
    times = np.unique(times[np.isfinite(times)])
    if not len(times):
        return "s"
    middle, step = np.median(times), np.median(np.diff(times)) if len(times) > 1 else 0.0
    for unit, per_s in PER_SECOND.items():
        if _FIRST_S <= middle / per_s < LAST_S and step / per_s <= _LONGEST_STEP_S:
            return unit
    if step < 1:
        return "s"
    raise InputError(
        f"{source}: the time starts at {times[0]:g} and steps by {step:g}, which could be in any "
        'unit; give time.unit in the map: "s", "ms", "us" or "ns"'
    )


def from_iso(cell: str) -> tuple[float, bool] | None:
    """Seconds since 1970, and whether the text gave its zone. Without one it is taken as UTC."""
    try:
        moment = datetime.fromisoformat(cell) if ":" in cell else None
    except ValueError:
        return None
    if moment is None:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), bool(moment.tzinfo)


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.lower()).strip()
