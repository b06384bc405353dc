"""What the officer's forms share: times, files, and errors that speak of no command line."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime
from functools import cache, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any
from zoneinfo import available_timezones

from fastapi import Depends, Form, UploadFile
from pydantic import AfterValidator, AwareDatetime

from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import Period
from covey.core.text import dates
from covey.server.console.routing import F, Needs, Router
from covey.server.console.sign_in import Field
from covey.server.fleet import Fleet

Day = Annotated[date, Form()]
MaybeDay = Annotated[date | None, Form()]

_WORDS = {
    "--subject, --site or --robot": "a subject, a site or robots",
    "--since and a later --until": "a start and a later end",
    "--since and --until": "a start and an end",
    "its --site": "its site",
    "give --dates dmy or --dates mdy": "choose the order of dates",
    "give --new-subjects": "accept new subjects",
    "give --timezone": "choose the time zone",
    "give --encoding": "name its encoding",
    "--encoding names another": "you can name another encoding",
    "give --ignore": "list it under the columns to leave out:",
    "name one with --sheet": "name the sheet",
    "; see `covey fleet list`": "; check the spelling",
    "; see `covey consent notice add`": "; add the notice first",
    "from `covey ledger checkpoint`": "that was downloaded here",
}


def plain(text: str) -> str:
    for command, words in _WORDS.items():
        text = text.replace(command, words)
    return re.sub(r"; see `covey [a-z ]+`", "", text)


class PlainArea(Router):
    """The functions behind its routes word their remedies for the command line."""

    def _route(self, method: str, path: str, needs: Needs, **options: Any) -> Callable[[F], F]:
        add = super()._route(method, path, needs, **options)

        def reworded(function: F) -> F:
            @wraps(function)
            def route(*arguments: Any, **named: Any) -> Any:
                try:
                    return function(*arguments, **named)
                except (InputError, RefusedError) as error:
                    error.args = (plain(str(error)),)
                    raise

            add(route)
            return function

        return reworded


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
            error.args = (str(error).replace(str(path), name),)
            raise
