"""What the officer's forms share: times and files."""

import re
from contextlib import AbstractContextManager
from datetime import date
from functools import cache
from pathlib import Path
from typing import Annotated
from zoneinfo import available_timezones

from fastapi import Depends, Form, UploadFile

from covey.core.errors import InputError
from covey.core.protocol.gateway import Period
from covey.server.api.parameters import Upload, read_period
from covey.server.console.sign_in import Field
from covey.server.fleet import Fleet

MaybeDay = Annotated[date | None, Form()]


@cache
def zones() -> dict[str, str]:
    places = sorted(zone for zone in available_timezones() if re.match(r"(?!Etc)[A-Z]\w+/", zone))
    return {"": "Choose one", "UTC": "UTC"} | {place: place.replace("_", " ") for place in places}


def _period(since: Field = "", until: Field = "", zone: Field = "") -> Period:
    """A wrong guess at the zone would take the wrong hours."""
    if (since or until) and not zone:
        raise InputError("choose the time zone of those times")
    return read_period(since or None, until or None, zone)


During = Annotated[Period, Depends(_period)]


def saved(fleet: Fleet, upload: UploadFile) -> AbstractContextManager[Path]:
    return Upload.of(upload).saved(fleet)
