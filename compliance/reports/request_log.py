"""The log of subjects' requests, with what CCPA regulation 7101 asks to be kept."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import date

from dateutil.relativedelta import relativedelta

from covey.compliance.requests import subject_requests
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.requests.subject_requests import Request, Step
from covey.core.text.names import shown
from covey.core.values import Value

MONTHS = 24
_PERSONAL = "subject", "channel", "reply", "ground_of_refusal"
_FORMULA = re.compile(r"(^|;)(?=[\s\"'\u200c\u200d]*[-=+@\uff0b\uff0d\uff1d\uff20])")
_VALUE = re.compile(r"[\d.,:/\s%$€£()e+-]*\d[%)]?|true|false", re.IGNORECASE)


class RequestLogRow(Value):
    id: str
    subject: str | None
    kind: str
    law: str
    channel: str | None
    received: date
    due: date
    legal_date: date  # with any extension that counts
    acknowledged: date | None
    identity_checked: date | None
    extended: date | None
    status: str
    completed: date | None
    replied: date | None
    reply: str | None
    refused: date | None
    ground_of_refusal: str | None
    late: bool  # it had neither its final reply nor a refusal by the legal date


def lines(
    fleet: FleetRecords, months: int = MONTHS, *, personal: bool = True
) -> list[RequestLogRow]:
    """Those that are open or unanswered, or in which anything happened in the last `months`."""
    today = fleet.clock.now().date()
    with fleet.reading() as connection:
        requests = subject_requests.listed(connection)
    first = today - relativedelta(months=months)
    recent = [
        _line(request, today)
        for request in requests
        if request.is_queued or _last_day(request) >= first
    ]
    hidden = {} if personal else dict.fromkeys(_PERSONAL)
    recent.sort(key=lambda row: (row.received, row.id))
    return [row.model_copy(update=hidden) for row in recent]


def as_csv(rows: Sequence[RequestLogRow]) -> bytes:
    """With the mark by which spreadsheets know UTF-8."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(RequestLogRow.model_fields)
    writer.writerows([_cell(value) for _, value in line] for line in rows)
    return text.getvalue().encode("utf-8-sig")


def _cell(value: object) -> str:
    """An apostrophe keeps text from being run as a formula, or turned into a number or a date.

    Some spreadsheets split at semicolons, so what follows one is guarded too.
    """
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = re.sub(" +", " ", shown(value)).strip()
    return f"'{text}" if _VALUE.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def _line(request: Request, today: date) -> RequestLogRow:
    def day(step: Step) -> date | None:
        return event.day if (event := request.last(step)) else None

    reply, refusal = request.last("replied"), request.last("refused")
    return RequestLogRow(
        **request.model_dump(
            include={"id", "subject", "kind", "law", "channel", "received", "due"}
        ),
        legal_date=request.legal_deadline,
        acknowledged=day("acknowledged"),
        identity_checked=day("identity checked"),
        extended=day("extended"),
        status=request.status,
        completed=request.completed.date() if request.completed else None,
        replied=day("replied"),
        reply=reply.note if reply else None,
        refused=day("refused"),
        ground_of_refusal=refusal.note if refusal else None,
        late=(request.answered or today) > request.legal_deadline,
    )


def _last_day(request: Request) -> date:
    completed = [request.completed.date()] if request.completed else []
    return max([request.received, *completed, *(event.day for event in request.events)])
