"""All that a run needs to go on after a restart. Sessions are not in it: robots open new ones."""

import io
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

import numpy as np

from covey.core.values import Array, Value
from covey.privacy.plan import Plan


class SumRecord(Value):
    time: datetime
    cohort: int
    steps: int  # that the server had taken when it asked
    robots: int = 0
    clip_norm: float
    score: float | None = None  # the mean held-out loss, each capped
    score_noise: float | None = None
    failure: str | None = None


class CohortState(Value):
    plan: Plan
    robots: tuple[str, ...]
    asked: int  # sums, each counted before it is asked, so that none is asked twice
    trained: int
    heard: tuple[str, ...]
    pending: SumRecord | None  # what to record, if the sum that is under way never ends


class Checkpoint(Value):
    format: Literal[1] = 1
    cohorts: tuple[CohortState, ...]
    steps: int
    clip_norm: float
    buffer_variance: float
    history: tuple[SumRecord, ...]

    @property
    def rounds(self) -> int:
        """That every cohort has finished."""
        return min((each.trained for each in self.cohorts), default=0)


def pack(arrays: Mapping[str, Array]) -> bytes:
    np.savez(sink := io.BytesIO(), allow_pickle=False, **arrays)
    return sink.getvalue()


def unpack(data: bytes) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))
