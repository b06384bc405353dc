"""Warn of deadlines, and notice from outside the sweep that it has stopped."""

import logging
import time
from collections.abc import Iterator
from datetime import date, datetime, timedelta

from sqlalchemy import Connection

from covey.compliance.requests import records, subject_requests
from covey.core.errors import RefusedError
from covey.core.system.checkup import Caution
from covey.server.alerts import notifications
from covey.server.fleet import Fleet

STOPPED_AFTER = timedelta(hours=1)
_WARNINGS_DAYS = 1, 7
_LOOK_EVERY_S = 60


def concerns(connection: Connection, today: date) -> Iterator[tuple[str, str, str]]:
    """Each with its kind, and what makes it new. They name no person and no robot."""
    for request in subject_requests.listed(connection, active=True):
        failed = sorted(name for name, store in request.stores.items() if store.failure)
        if failed and request.is_open:
            text = f"The {request.kind} request {request.id} fails in: {', '.join(failed)}."
            yield "erasure.failing", f"{request.id} {today}", text
    for request in subject_requests.unanswered(connection):
        left, once = (request.due - today).days, f"{request.id} {request.due}"
        what = f"The {request.kind} request {request.id}"
        state = f"is {request.status}" if request.is_open else "has had no final reply"
        if left < 0:
            yield "request.overdue", once, f"{what} was due on {request.due}, and {state}."
        elif warning := next((days for days in _WARNINGS_DAYS if left <= days), None):
            yield (
                "request.due",
                f"{once} {warning}",
                f"{what} is due on {request.due}, and {state}.",
            )
    for hold in records.listed_holds(connection):
        if hold.review <= today:
            text = f"The legal hold {hold.id} was to be reviewed on {hold.review}."
            yield "hold.review", f"{hold.id} {hold.review}", text


def warn(fleet: Fleet) -> None:
    with fleet.reading() as connection:
        found = list(concerns(connection, fleet.clock.now().date()))
        news = [
            request for request in found if not notifications.was_told(connection, *request[:2])
        ]
    for kind, once, text in news:
        with fleet.database.writing() as connection:
            notifications.tell(fleet, connection, kind, text, once=once)


def last_sweep(fleet: Fleet) -> datetime | None:
    """When one last ran to its end."""
    with fleet.reading() as connection:
        return records.marked(connection, "swept")


class Watch:
    """For a process other than the sweep's."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._started, self.is_well = fleet, fleet.clock.now(), True

    def look(self) -> None:
        """It warns and delivers in the sweep's place, since all the chores may be stuck."""
        fleet, now = self._fleet, self._fleet.clock.now()
        last = last_sweep(fleet) or self._started
        self.is_well = now - max(last, self._started) <= STOPPED_AFTER
        if not self.is_well:
            text = f"No sweep has finished since {last:%F %R} UTC, so erasure may be late."
            with fleet.database.writing() as connection:
                notifications.tell(
                    fleet, connection, "sweep.stopped", text, once=f"{last} {now:%F}"
                )
            warn(fleet)
            notifications.deliver(fleet)

    def keep_up(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY_S)
            try:
                self.look()
            except Exception:
                logging.getLogger(__name__).exception("the sweep could not be watched")


def examine(fleet: Fleet) -> str:
    """For `covey doctor`. If a running server's sweep has stopped, its monitor says so too."""
    now, last = fleet.clock.now(), last_sweep(fleet)
    with fleet.reading() as connection:
        found, waiting = (
            list(concerns(connection, now.date())),
            subject_requests.unanswered(connection),
        )
    texts = [text for _, _, text in found]
    if last and now - last > STOPPED_AFTER:
        texts.insert(0, f"No sweep has finished since {last:%F %R} UTC; try `covey erasure run`.")
    if any(kind in ("request.overdue", "erasure.failing") for kind, _, _ in found):
        raise RefusedError(" ".join(texts))
    if texts:
        raise Caution(" ".join(texts))
    swept = f"the last sweep was at {last:%F %R} UTC" if last else "there has been no sweep yet"
    return f"{len(waiting)} requests await their reply, and {swept}"
