"""Send alerts about deadlines, and notice from outside the sweep that it has stopped."""

import logging
import time

from covey.compliance.requests import deadlines
from covey.server.alerts import notifications
from covey.server.fleet import Fleet

_CHECK_EVERY_S = 60


def warn_of_deadlines(fleet: Fleet) -> None:
    with fleet.reading() as connection:
        concerns = list(deadlines.concerns(connection, fleet.clock.now().date()))
        new = [alert for alert in concerns if not notifications.was_queued(connection, *alert[:2])]
    for kind, once, text in new:
        with fleet.database.writing() as connection:
            notifications.queue(fleet, connection, kind, text, once=once)


class SweepWatchdog:
    """Checks that sweeps still finish. Run it in another process than the sweep's."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._started, self.is_healthy = fleet, fleet.clock.now(), True

    def check(self) -> None:
        """It sends and delivers alerts in the sweep's place, since the scheduler may be stuck."""
        fleet, now = self._fleet, self._fleet.clock.now()
        last = deadlines.last_sweep(fleet) or self._started
        self.is_healthy = now - max(last, self._started) <= deadlines.STOPPED_AFTER
        if not self.is_healthy:
            text = f"No sweep has finished since {last:%F %R} UTC, so erasure may be late."
            once = f"{last} {now:%F}"
            with fleet.database.writing() as connection:
                notifications.queue(fleet, connection, "sweep.stopped", text, once=once)
            warn_of_deadlines(fleet)
            notifications.deliver(fleet)

    def run(self) -> None:
        while True:
            time.sleep(_CHECK_EVERY_S)
            try:
                self.check()
            except Exception:
                logging.getLogger(__name__).exception("the sweep could not be watched")
