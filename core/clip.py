"""A clip: the moments around one event, with nothing that says exactly when or where."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeInt

from covey.core.contract import PolicyContract
from covey.core.episode import ACTION, OPERATOR, pack, unpack
from covey.core.errors import InputError
from covey.core.values import Array, Digest, Value

EventKind: TypeAlias = Literal["fall", "intervention"]
Region = Annotated[str, Field(pattern=r"^\d{1,2}[NS] \d{1,3}[EW]$")]

LONGEST_S = 10.0
MAX_BYTES = 16 * 2**20


class ClipHeader(Value):
    format: Literal[1] = 1
    kind: EventKind
    event_row: NonNegativeInt
    day: date
    region: Region | None
    policy_sha256: Digest | None


@dataclass(frozen=True)
class Clip:
    header: ClipHeader
    channels: Mapping[str, Array]  # each float32 [steps, width]

    def to_bytes(self) -> bytes:
        return pack(self.header, self.channels)

    @classmethod
    def checked(cls, data: bytes, contract: PolicyContract) -> Self:
        """Read a clip that holds the contract's declared channels, and nothing else."""
        if len(data) > MAX_BYTES:
            raise InputError(f"a clip has {len(data):,} bytes; the limit is {MAX_BYTES:,}")
        header, channels = unpack(ClipHeader, data, "a clip", max_values=MAX_BYTES // 4)
        if sorted(channels) != (declared := sorted(declared_channels(contract))):
            raise InputError(f"a clip has the channels {sorted(channels)}, not {declared}")
        if not header.event_row < len(channels[ACTION]) <= LONGEST_S * contract.control_hz:
            raise InputError(f"a clip must hold its event and last {LONGEST_S:g} s at most")
        if not all(np.isfinite(values).all() for values in channels.values()):
            raise InputError("a clip holds NaN or infinity")
        return cls(header, channels)


def declared_channels(contract: PolicyContract) -> list[str]:
    return [ACTION, OPERATOR, *(channel.name for channel in contract.clip_channels)]
