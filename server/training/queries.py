"""The server's half of a `Job`: ask every cohort each query in turn, and pool their sums."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from covey.core.errors import InputError, RefusedError
from covey.core.system.plugins import Choice
from covey.core.system.progress import Progress, silent
from covey.privacy.dp.messages import JobRequest
from covey.privacy.dp.plan import SMALLEST_COHORT, Plan
from covey.privacy.jobs.base import MAX_SIZE, Job, Query, Sum, add_sums
from covey.server.training.checkpoint import Findings, JobSum
from covey.server.training.cohort import Cohort, CohortTotal
from covey.server.training.federated_run import (
    ActiveJob,
    ClientPool,
    FederatedRun,
    RunCallbacks,
    SumQuery,
)
from covey.server.training.offers import NeededPolicies
from covey.server.training.settings import RunSettings


class Queries:
    """All its state is in the run's `job_sums`, so it goes on from any checkpoint."""

    def __init__(self, run: FederatedRun, name: str, job: Job, *, held_out: bool = False) -> None:
        self.name, self._run, self._job, self._held_out = name, run, job, held_out
        self._choice = Choice(name=name, **job.model_dump(mode="json"))
        self.policies = NeededPolicies(files=files) if (files := job.policy_files()) else None
        self._index, self._query = 0, Query()

    def carry_out(self, run_job: Callable[[ActiveJob], None]) -> list[Sum]:
        """Gives the pooled sums, which are fewer than planned if the job ended early or failed."""
        sums: list[Sum] = []
        for index in range(self._job.sums):
            self._index = index
            answered = self._parts(self._index)
            query = answered[0].query if answered else next_query(self.name, self._job, sums)
            if query is None:
                break
            if not self._parts(self._index + 1):  # a late answer would change what came after it
                self._query = query
                run_job(self)
            if not (answered := self._parts(self._index)):
                break
            sums.append(add_sums([_as_sum(part) for part in answered]))
        return sums

    def findings(self, sums: Sequence[Sum]) -> Findings:
        """The job's result, and that of each site whose cohort answered every query."""
        sites = {}
        parts = [part for part in self._run.job_sums if part.job == self.name]
        for number, cohort in enumerate(self._run.cohorts):
            own = [part for part in parts if part.cohort == number]
            if cohort.site is not None and len(own) == len(sums):
                sites[cohort.site] = _as_json(self._job.result(list(map(_as_sum, own))))
        return Findings(overall=_as_json(self._job.result(sums)), sites=sites)

    def sums_wanted(self, number: int, cohort: Cohort) -> int:
        answered = any(part.cohort == number for part in self._parts(self._index))
        return int(cohort.sums_left > 0 and not answered)

    def ask(self, number: int, cohort: Cohort) -> SumQuery:
        fields = {"job": self._choice, "query": self._query, "held_out": self._held_out}
        return SumQuery(kind=JobRequest, size=self._job.size(self._query), fields=fields)

    def take(
        self, number: int, cohort: Cohort, query: SumQuery, total: CohortTotal
    ) -> dict[str, Any]:
        weight, robots = cohort.plan.episode_weight(self._held_out), len(total.robots)
        part = JobSum(
            job=self.name,
            index=self._index,
            cohort=number,
            query=self._query,
            total=(total.vector / weight).tolist(),
            noise=cohort.plan.job_noise(robots, self._held_out),
            robots=robots,
        )
        self._run.job_sums.append(part)
        return {}

    def _parts(self, index: int) -> list[JobSum]:
        return [part for part in self._run.job_sums if (part.job, part.index) == (self.name, index)]


class SingleJob(FederatedRun):
    """A run of one job, which makes no policy. After `run`, `findings` is its result.

    With `sites`, which gives each robot's, every site that fills a cohort has one to itself.
    """

    def __init__(
        self,
        settings: RunSettings,
        name: str,
        job: Job,
        pool: ClientPool,
        progress: Progress = silent,
        callbacks: RunCallbacks | None = None,
        sites: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(settings, pool, progress, callbacks)
        self.purpose, self._job, self._sites = job.purpose, job, sites
        self._queries = Queries(self, name, job)
        self.findings: Findings | None = None

    def _plan_for(self, robots: int) -> Plan:
        return job_plan(self._settings, self._job, robots)

    def _groups(self, robots: Sequence[str]) -> list[tuple[list[str], str | None]]:
        if self._sites is None:
            return super()._groups(robots)
        size = self._settings.cohorts.size or SMALLEST_COHORT
        at_site = defaultdict[str | None, list[str]](list)
        for robot in robots:
            at_site[self._sites.get(robot)].append(robot)
        groups = [(group, site) for site, group in at_site.items() if site and len(group) >= size]
        if not groups:
            return super()._groups(robots)
        placed = {robot for group, _ in groups for robot in group}
        others = [robot for robot in robots if robot not in placed]
        return [*groups, (others, None)] if len(others) >= size else list(groups)

    def _carry_out(self, run_job: Callable[[ActiveJob], None]) -> None:
        if not (sums := self._queries.carry_out(run_job)):
            raise RefusedError(f"no sum was completed: {self._first_failure()}")
        self.findings = self._queries.findings(sums)


def job_plan(settings: RunSettings, job: Job, robots: int) -> Plan:
    return settings.plan_with(robots, purpose=job.purpose, surveys=job.sums + settings.retries)


def next_query(name: str, job: Job, sums: Sequence[Sum]) -> Query | None:
    """The job's next query, as robots will read it. InputError if they could not answer it."""
    if (query := job.next_query(sums)) is None:
        return None
    query = _as_json(query)
    if not 0 < (size := job.size(query)) <= MAX_SIZE:
        raise InputError(f"{name} asks for {size:,} values; a job may for 1 to {MAX_SIZE:,}")
    return query


def _as_sum(part: JobSum) -> Sum:
    return Sum(query=part.query, total=np.array(part.total), noise=part.noise, robots=part.robots)


def _as_json(value: object) -> dict[str, Any]:
    """NumPy's numbers and arrays become JSON's, and a NaN becomes null."""
    plain = to_jsonable_python(value, inf_nan_mode="null", fallback=lambda part: part.tolist())
    if not isinstance(plain, dict):
        raise InputError(f"a job's query and its result are dicts, and not {type(value).__name__}")
    return plain
