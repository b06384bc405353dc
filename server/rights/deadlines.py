"""Warn of deadlines, and notice from outside the sweep that it has stopped."""

import logging
import time
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta

from covey.compliance import requests
from covey.compliance.requests import Request
from covey.core.checkup import Caution
from covey.core.errors import RefusedError
from covey.server import alerts
from covey.server.fleet import Fleet
from covey.server.rights import records
from covey.server.rights.records import Hold

STOPPED_AFTER = timedelta(hours=1)
_WARNINGS_DAYS = 1, 7
_LOOK_EVERY_S = 60


def concerns(
    active: Sequence[Request], holds: Sequence[Hold], today: date
) -> Iterator[tuple[str, str, str]]:
    """Each with its kind, and what makes it new. They name no person and no robot."""
    for each in active:
        left, what = (each.due - today).days, f"The {each.kind} request {each.id}"
        if not each.is_open:
            continue
        if failed := sorted(name for name, store in each.stores.items() if store.failure):
            yield "erasure.failing", f"{each.id} {today}", f"{what} fails in: {', '.join(failed)}."
        if each.status == "held" and each.last("replied"):
            continue
        if left < 0:
            yield "request.overdue", f"{each.id} {each.due}", f"{what} was due on {each.due}."
        elif warning := next((days for days in _WARNINGS_DAYS if left <= days), None):
            text = f"{what} is due on {each.due}, and is {each.status}."
            yield "request.due", f"{each.id} {each.due} {warning}", text
    for hold in holds:
        if hold.review <= today:
            text = f"The legal hold {hold.id} was to be reviewed on {hold.review}."
            yield "hold.review", f"{hold.id} {hold.review}", text


def warn(fleet: Fleet) -> None:
    with fleet.reading() as connection:
        active, holds = requests.listed(connection, active=True), records.listed_holds(connection)
        found = concerns(active, holds, fleet.clock.now().date())
        news = [each for each in found if not alerts.was_told(connection, *each[:2])]
    for kind, once, text in news:
        with fleet.database.writing() as connection:
            alerts.tell(fleet, connection, kind, text, once=once)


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
                alerts.tell(fleet, connection, "sweep.stopped", text, once=f"{last} {now:%F}")
            warn(fleet)
            alerts.deliver(fleet)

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
        active, holds = requests.listed(connection, active=True), records.listed_holds(connection)
    found = list(concerns(active, holds, now.date()))
    texts = [text for _, _, text in found]
    if last and now - last > STOPPED_AFTER:
        texts.insert(0, f"No sweep has finished since {last:%F %R} UTC; try `covey erasure run`.")
    if any(kind in ("request.overdue", "erasure.failing") for kind, _, _ in found):
        raise RefusedError(" ".join(texts))
    if texts:
        raise Caution(" ".join(texts))
    swept = f"the last sweep was at {last:%F %R} UTC" if last else "there has been no sweep yet"
    return f"{sum(each.is_open for each in active)} requests are open, and {swept}"
