"""What a robot and its server say to each other, training aside."""

from datetime import date
from typing import Literal, Protocol, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from covey.core.consent import Purpose
from covey.core.identity import Certificate
from covey.core.values import Bytes32, Digest, Name, Value


class Enrolment(Value):
    """What a robot pins when it joins a fleet."""

    format: Literal[1] = 1
    certificate: Certificate
    fleet_key: Bytes32
    release_root: bytes  # TUF root metadata


class Orders(Value):
    consent: frozenset[Purpose]
    erasures: tuple[Name, ...]  # the ids of requests that the robot has yet to acknowledge


class HealthReport(Value):
    """One day's counts under one policy. A success is an episode that needed no operator."""

    day: date
    policy_sha256: Digest
    episodes: PositiveInt
    successes: NonNegativeInt
    falls: NonNegativeInt

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.successes + self.falls > self.episodes:
            raise ValueError("more successes and falls than episodes")
        return self


class ErasureReceipt(Value):
    erasure: Name
    signature: bytes  # the robot's, on the id


class Gateway(Protocol):
    """A connection on which the server knows which robot is speaking."""

    def orders(self) -> Orders: ...

    def download(self, path: str) -> bytes | None:
        """A file of the release repository, if there is one."""

    def upload_clip(self, clip: bytes) -> None: ...

    def report_health(self, report: HealthReport) -> None: ...

    def acknowledge_erasure(self, receipt: ErasureReceipt) -> None: ...
