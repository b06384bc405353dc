"""How fast one robot may call."""

from dataclasses import dataclass

CALLS_A_SECOND, CALLS_AT_ONCE = 100, 500  # a round takes about 30, and a MiB of a file one
IN_FLIGHT = 8


@dataclass
class RateLimiter:
    """A token bucket."""

    time_s: float
    calls: float = CALLS_AT_ONCE
    in_flight: int = 0

    def admit(self, now_s: float) -> bool:
        self.calls = min(self.calls + (now_s - self.time_s) * CALLS_A_SECOND, CALLS_AT_ONCE)
        self.time_s = now_s
        if self.calls < 1 or self.in_flight >= IN_FLIGHT:
            return False
        self.calls -= 1
        return True
