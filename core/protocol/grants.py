"""What robot and server tell each other about consent, beyond its purposes."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, Field

from covey.core.protocol.consent import FIRST_PURPOSES, Purpose
from covey.core.values import Name, WireMessage


class Grant(WireMessage, wire_name="Grant"):
    """Consent that stands, even while a restriction forbids its use."""

    purpose: Annotated[str, 1]  # a newer server may know more purposes
    until: Annotated[AwareDatetime | None, 2] = None


class Gap(WireMessage, wire_name="Gap"):
    """A time without consent. What was recorded in it never serves that purpose."""

    purpose: Annotated[str, 1]
    since: Annotated[AwareDatetime | None, 2] = None
    until: Annotated[AwareDatetime | None, 3] = None  # the first moment with consent again

    def overlaps(self, start: datetime | None, end: datetime | None) -> bool:
        """An end that is not known may be any."""
        ends_before = end and self.since and end < self.since
        starts_after = start and self.until and start >= self.until
        return not (ends_before or starts_after)


class Withdrawal(WireMessage, wire_name="Withdrawal"):
    """A withdrawal of consent that was made on the robot."""

    id: Annotated[Name, 1]
    purposes: Annotated[tuple[Purpose, ...], 2] = Field(min_length=1, max_length=len(Purpose))
    time: Annotated[AwareDatetime | None, 3] = None  # none if the robot's clock was plainly wrong
    signature: Annotated[bytes, 4] = b""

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
