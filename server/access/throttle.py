"""Limit guesses at passwords, for each name and for each address."""

import threading
from collections import OrderedDict
from datetime import datetime, timedelta

WINDOW = timedelta(minutes=15)
MOST_PER_NAME, MOST_PER_ADDRESS = 5, 50
_REMEMBERED = 100_000


class Throttle:
    def __init__(self) -> None:
        self._tries: OrderedDict[tuple[str, str], list[datetime]] = OrderedDict()
        self._lock = threading.Lock()

    def admit(self, name: str, address: str, now: datetime) -> timedelta | None:
        """Count a guess before it is checked, or say how long it must wait."""
        limits = {_name_key(name): MOST_PER_NAME, ("address", address): MOST_PER_ADDRESS}
        with self._lock:
            recent = {
                key: [time for time in self._tries.get(key, ()) if now - time < WINDOW]
                for key in limits
            }
            if oldest := [tries[0] for key, tries in recent.items() if len(tries) >= limits[key]]:
                return max(oldest) + WINDOW - now
            for key, tries in recent.items():
                self._tries[key] = [*tries, now]
                self._tries.move_to_end(key)
            while len(self._tries) > _REMEMBERED:
                self._tries.popitem(last=False)
        return None

    def forgive(self, name: str, address: str) -> None:
        """Stop counting a guess that was right, and the earlier ones for that name."""
        with self._lock:
            self._tries.pop(_name_key(name), None)
            if tries := self._tries.get(("address", address)):
                tries.pop()


def _name_key(name: str) -> tuple[str, str]:
    return "name", name.strip().lower()[:200]
