"""What the officer's forms share: times and files."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from zoneinfo import available_timezones

from fastapi import Depends, Form, UploadFile
from pydantic import AfterValidator, AwareDatetime

from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import Period
from covey.core.text import dates
from covey.server.console.sign_in import Field
from covey.server.fleet import Fleet

Day = Annotated[date, Form()]
MaybeDay = Annotated[date | None, Form()]


@cache
def zones() -> dict[str, str]:
    places = sorted(zone for zone in available_timezones() if re.match(r"(?!Etc)[A-Z]\w+/", zone))
    return {"": "Choose one", "UTC": "UTC"} | {place: place.replace("_", " ") for place in places}


def _in_the_calendar(time: datetime) -> datetime:
    """At its very ends, a change of zone overflows."""
    if not 1970 <= time.year < 9999:
        raise ValueError("give a year from 1970 to 9998, or leave an open end out")
    return time


def _ends_in_the_calendar(period: Period) -> Period:
    for end in filter(None, (period.since, period.until)):
        _in_the_calendar(end)
    return period


Moment = Annotated[AwareDatetime, AfterValidator(_in_the_calendar)]
Stretch = Annotated[Period, AfterValidator(_ends_in_the_calendar)]


def _period(since: Field = "", until: Field = "", zone: Field = "") -> Period:
    """A wrong guess at the zone would take the wrong hours."""
    if (since or until) and not zone:
        raise InputError("choose the time zone of those times")
    local = dates.zone(zone)
    return Period(
        since=dates.read(since, local=local).start if since else None,
        until=dates.read(until, local=local).last if until else None,
    )


During = Annotated[Period, Depends(_period)]


def names(text: str) -> tuple[str, ...]:
    """Of robots, which have no spaces or commas."""
    return tuple(text.replace(",", " ").split())


@contextmanager
def saved(fleet: Fleet, upload: UploadFile) -> Iterator[Path]:
    """As a file, for as long as it is read. Errors call it by the name that it came with."""
    name = (upload.filename or "the file")[-100:]
    suffix = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name)
    with TemporaryDirectory(dir=fleet.scratch) as folder:
        path = Path(folder, f"upload{suffix[0] if suffix else ''}")
        with path.open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        try:
            yield path
        except (InputError, RefusedError) as error:
            error.cause = error.cause.replace(str(path), name)
            raise
