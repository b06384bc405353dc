"""The consent rule, which robot and server both enforce."""

from collections.abc import Collection
from datetime import UTC
from enum import StrEnum

from pydantic import AwareDatetime, Field

from covey.core.errors import RefusedError
from covey.core.values import Name, Value


class Purpose(StrEnum):
    """What an owner can agree to. All start off."""

    RECORD = "record"
    TRAIN = "train"
    CLIPS = "clips"
    TRANSCRIPTS = "transcripts"
    MONITORING = "monitoring"


class Method(StrEnum):
    """How a decision was made known."""

    APP = "app"
    WEB = "web"
    PAPER = "paper"
    EMAIL = "email"
    SPOKEN = "spoken"
    ROBOT = "robot"
    UNSTATED = "unstated"


class Grant(Value):
    """Consent that stands, even while a restriction forbids its use."""

    purpose: str  # a newer server may know more purposes
    until: AwareDatetime | None = None


class Withdrawal(Value):
    """One that was made on the robot."""

    id: Name
    purposes: tuple[Purpose, ...] = Field(min_length=1, max_length=len(Purpose))
    time: AwareDatetime | None = None  # none if the robot's clock was plainly wrong
    signature: bytes = b""

    def statement(self, robot: str) -> bytes:
        """What the robot signs."""
        time = self.time.astimezone(UTC).isoformat() if self.time else "-"
        return f"{robot} {self.id} {','.join(self.purposes)} {time}".encode()


def require(purpose: Purpose, granted: Collection[Purpose]) -> None:
    if purpose not in granted:
        raise RefusedError(f"the owner has not consented to '{purpose}'")
