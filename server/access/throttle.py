"""Limit guesses at passwords, for each name and for each address."""

import threading
from collections import OrderedDict
from datetime import datetime, timedelta

WINDOW = timedelta(minutes=15)
FOR_A_NAME, FOR_AN_ADDRESS = 5, 50
_REMEMBERED = 100_000


class Throttle:
    def __init__(self) -> None:
        self._tries: OrderedDict[tuple[str, str], list[datetime]] = OrderedDict()
        self._lock = threading.Lock()

    def admit(self, name: str, address: str, now: datetime) -> timedelta | None:
        """Count a guess before it is checked, or say how long it must wait."""
        limits = {_named(name): FOR_A_NAME, ("address", address): FOR_AN_ADDRESS}
        with self._lock:
            recent = {
                key: [tried_s for tried_s in self._tries.get(key, ()) if now - tried_s < WINDOW]
                for key in limits
            }
            if full := [tries[0] for key, tries in recent.items() if len(tries) >= limits[key]]:
                return max(full) + WINDOW - now
            for key, tries in recent.items():
                self._tries[key] = [*tries, now]
                self._tries.move_to_end(key)
            while len(self._tries) > _REMEMBERED:
                self._tries.popitem(last=False)
        return None

    def forgive(self, name: str, address: str) -> None:
        """The guess was right."""
        with self._lock:
            self._tries.pop(_named(name), None)
            del self._tries.get(("address", address), [])[-1:]


def _named(name: str) -> tuple[str, str]:
    return "name", name.strip().lower()[:200]
