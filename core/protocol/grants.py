"""What robot and server tell each other about consent, beyond its purposes."""

from datetime import UTC, datetime

from pydantic import AwareDatetime, Field

from covey.core.protocol.consent import FIRST_PURPOSES, Purpose
from covey.core.values import Name, Value


class Grant(Value):
    """Consent that stands, even while a restriction forbids its use."""

    purpose: str  # a newer server may know more purposes
    until: AwareDatetime | None = None


class Gap(Value):
    """A time without consent. What was recorded in it never serves that purpose."""

    purpose: str
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None  # the first moment with consent again

    def overlaps(self, start: datetime | None, end: datetime | None) -> bool:
        """An end that is not known may be any."""
        before = end and self.since and end < self.since
        return not (before or (start and self.until and start >= self.until))


class Withdrawal(Value):
    """One that was made on the robot."""

    id: Name
    purposes: tuple[Purpose, ...] = Field(min_length=1, max_length=len(Purpose))
    time: AwareDatetime | None = None  # none if the robot's clock was plainly wrong
    signature: bytes = b""

    @property
    def ended(self) -> tuple[Purpose, ...]:
        """The purposes that it ends. The first release says "everything" by naming all it knows."""
        if FIRST_PURPOSES.issubset(self.purposes):
            return tuple(sorted(Purpose))
        return self.purposes

    def statement(self, robot: str) -> bytes:
        """What the robot signs."""
        time = self.time.astimezone(UTC).isoformat() if self.time else "-"
        return f"{robot} {self.id} {','.join(self.purposes)} {time}".encode()
