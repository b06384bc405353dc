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
