"""The consent rule, which robot and server both enforce."""

from collections.abc import Collection
from enum import StrEnum

from covey.core.errors import RefusedError


class Purpose(StrEnum):
    """What an owner can agree to. All start off."""

    RECORD = "record"
    TRAIN = "train"
    CLIPS = "clips"
    TRANSCRIPTS = "transcripts"
    MONITORING = "monitoring"
    STATISTICS = "statistics"


# The purposes of the first release. A robot that runs it knows no others, and a consent sheet that
# grants "all" may have been signed when there were no others.
FIRST_PURPOSES = frozenset(
    (Purpose.RECORD, Purpose.TRAIN, Purpose.CLIPS, Purpose.TRANSCRIPTS, Purpose.MONITORING)
)


JOB_PURPOSES = frozenset((Purpose.TRAIN, Purpose.STATISTICS))  # a federated job has one of these


class Method(StrEnum):
    """How a decision was made known."""

    APP = "app"
    WEB = "web"
    PAPER = "paper"
    EMAIL = "email"
    SPOKEN = "spoken"
    ROBOT = "robot"
    UNSTATED = "unstated"


def require(purpose: Purpose, granted: Collection[Purpose]) -> None:
    if purpose not in granted:
        raise RefusedError(f"the owner has not consented to '{purpose}'")
