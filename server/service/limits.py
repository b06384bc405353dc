"""How fast one robot may call."""

from dataclasses import dataclass

CALLS_A_SECOND, BURST = 100, 500  # a round takes about 30, and a MiB of a file one
IN_FLIGHT = 8


@dataclass
class RateLimiter:
    """A token bucket."""

    time_s: float
    tokens: float = BURST
    in_flight: int = 0

    def admit(self, now_s: float) -> bool:
        self.tokens = min(self.tokens + (now_s - self.time_s) * CALLS_A_SECOND, BURST)
        self.time_s = now_s
        if self.tokens < 1 or self.in_flight >= IN_FLIGHT:
            return False
        self.tokens -= 1
        return True
