"""All that a run needs to go on after a restart. Sessions are not in it: robots open new ones."""

import io
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

import numpy as np
from pydantic import Field

from covey.core.policy.spend import Spend
from covey.core.values import Array, Value, optional
from covey.privacy.dp.plan import Plan


class SumRecord(Value):
    time: datetime
    cohort: int
    job: str = "training"
    steps: int  # that the server had taken when it asked
    robots: int = 0
    clip_norm: float | None = None
    score: float | None = None  # the mean held-out loss; none if noise or the cap spoils it
    score_noise: float | None = None
    score_cap: float | None = None
    capped: float | None = None  # the share of the held-out episodes whose loss was above the cap
    rows: float | None = None  # the episodes, or robots, that had examples, counted with noise
    rows_noise: float | None = None
    only_scored: bool = False  # it scored the last round's result, and trained no further
    failure: str | None = None


class JobSum(Value):
    """One cohort's answer to one query of a job."""

    job: str
    index: int  # of the query
    cohort: int
    query: dict[str, Any]
    total: tuple[float, ...]
    noise: float
    robots: int


class Findings(Value):
    """A job's result, as JSON."""

    overall: dict[str, Any]
    sites: dict[str, dict[str, Any]] = Field(default_factory=dict)  # that each filled a cohort


class CohortState(Value):
    plan: Plan
    robots: tuple[str, ...]
    site: str | None = None  # where the cohort stands for one
    asked: int  # sums, each counted before it is asked, so that none is asked twice
    closed: bool = False  # it is asked no more sums
    trained: int
    heard: tuple[str, ...]
    refusals: dict[str, str] = optional({})  # why each of some robots declined the job's policies
    pending: SumRecord | None  # what to record, if the sum that is under way never ends


class RunCheckpoint(Value):
    """Format 1 had training alone, and its fields mean the same here."""

    format: Literal[1, 2] = 2
    cohorts: tuple[CohortState, ...]
    history: tuple[SumRecord, ...]
    job_sums: tuple[JobSum, ...] = ()
    public: tuple[str, ...] = ()  # the ids of the public episodes that guide the run
    steps: int = 0
    clip_norm: float | None = None
    score_cap: float | None = None
    buffer_variance: float = 0.0

    @property
    def spend(self) -> Spend | None:
        """What the sums that were asked have spent. A robot is in one cohort only."""
        spends = (cohort.plan.spend(cohort.asked) for cohort in self.cohorts)
        return max(filter(None, spends), key=lambda spend: spend.releases, default=None)

    @property
    def rounds(self) -> int:
        """That every cohort has finished."""
        return min((cohort.trained for cohort in self.cohorts), default=0)


def pack(arrays: Mapping[str, Array]) -> bytes:
    sink = io.BytesIO()
    np.savez(sink, allow_pickle=False, **arrays)
    return sink.getvalue()


def unpack(data: bytes) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))
