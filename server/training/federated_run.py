"""Gather robots into cohorts, and ask each for the sums of a run's jobs. It knows no job's work."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from flwr.serverapp import Grid, ServerApp

from covey.core.errors import InputError, RefusedError
from covey.core.model.whitening import Whitening
from covey.core.policy.spend import Spend
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import Clock
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.privacy.dp.messages import ReadinessProbe, Ready, SumRequest
from covey.privacy.dp.plan import SMALLEST_COHORT, Plan
from covey.privacy.randomness import Keystream
from covey.server.training.checkpoint import CohortState, JobSum, RunCheckpoint, SumRecord
from covey.server.training.cohort import Cohort, CohortTotal
from covey.server.training.exchange import (
    Broadcast,
    MessageDispatcher,
    Pause,
    Steps,
    ask_with_retries,
)
from covey.server.training.offers import NeededPolicies
from covey.server.training.quorum import Present, cohorts_by_shift, may_add_a_cohort, next_step
from covey.server.training.settings import RunSettings

_MOST_OFFERS = 10  # of a job's policies, to virtual robots


@dataclass(frozen=True, kw_only=True)
class ClientPool:
    """The fleet, as a run sees it."""

    nodes: Callable[[], Mapping[str, int]]  # of the robots whose owners consent now
    fleet_key: bytes
    clock: Clock
    present: Callable[[], Present]
    seen_within: Callable[[float], Collection[str]]  # who checked in within these seconds
    central_noise: Keystream | None = None  # only the lab gives it
    silence_lasts: bool = False  # a virtual robot's does, so a run must not wait for it for ever


@dataclass(frozen=True, kw_only=True)
class SumQuery:
    """One sum that a job wants from one cohort."""

    kind: type[SumRequest]
    size: int
    fields: dict[str, Any]  # of the request
    singles: bool = False  # each robot's vector is kept as well
    facts: dict[str, Any] = field(default_factory=dict)  # for the run's history


class ActiveJob(Protocol):
    """The server's half of a job that is under way. Cohorts are known by their numbers."""

    name: str
    policies: NeededPolicies | None  # that a robot must build before it is asked

    def sums_wanted(self, number: int, cohort: Cohort) -> int:
        """How many more sums it wants from this cohort, without waiting for the others."""

    def ask(self, number: int, cohort: Cohort) -> SumQuery: ...

    def take(
        self, number: int, cohort: Cohort, query: SumQuery, total: CohortTotal
    ) -> dict[str, Any]:
        """Use a sum, and give what the history should say of it."""


class RunCallbacks:
    """Hears what a run does. Whatever it raises ends the run."""

    def waiting(self, reason: str) -> None:
        """No sum is under way."""

    def asking(self, run: "FederatedRun") -> None:
        """The checkpoint counts a sum that no robot has been asked yet."""

    def summed(self, run: "FederatedRun") -> None:
        """A sum has ended, well or badly."""


class FederatedRun(ABC):
    """One or more jobs on the same cohorts, under one privacy plan."""

    purpose = Purpose.TRAIN

    def __init__(
        self,
        settings: RunSettings,
        pool: ClientPool,
        progress: Progress = silent,
        callbacks: RunCallbacks | None = None,
    ) -> None:
        self._settings, self._pool, self._progress = settings, pool, progress
        self._callbacks = callbacks or RunCallbacks()
        self._pending: dict[int, tuple[int, SumRecord]] = {}  # by cohort, with the sums asked
        self.cohorts: list[Cohort] = []
        self.history: list[SumRecord] = []
        self.job_sums: list[JobSum] = []
        self.asked_robots: set[str] = set()  # each may have been charged, though it was not heard
        self._answered_s: dict[str, float] = {}  # when each robot answered the readiness probe

    @property
    def plan(self) -> Plan:
        """The first cohort's. The others make no more releases."""
        return self.cohorts[0].plan

    @property
    def spend(self) -> Spend | None:
        """What the sums that were asked have spent, which may be less than the plan."""
        return self.checkpoint().spend

    @property
    def participants(self) -> list[str]:
        return sorted(robot for cohort in self.cohorts for robot in cohort.heard)

    @property
    def steps(self) -> int:
        """That the server has taken with a policy's weights."""
        return 0

    def checkpoint(self) -> RunCheckpoint:
        cohorts = [
            CohortState(
                plan=cohort.plan,
                robots=tuple(cohort.robots),
                site=cohort.site,
                asked=self._pending[number][0] if number in self._pending else cohort.asked,
                closed=cohort.closed,
                trained=cohort.trained,
                heard=tuple(sorted(cohort.heard)),
                refusals=cohort.refusals,
                pending=self._pending[number][1] if number in self._pending else None,
            )
            for number, cohort in enumerate(self.cohorts)
        ]
        return RunCheckpoint(
            cohorts=tuple(cohorts), history=tuple(self.history), job_sums=tuple(self.job_sums)
        )

    def arrays(self) -> dict[str, Array]:
        """The rest of a checkpoint. They change only when a sum has ended."""
        return {}

    def restore(self, checkpoint: RunCheckpoint, arrays: Mapping[str, Array]) -> None:
        self.history[:], self.job_sums[:] = checkpoint.history, checkpoint.job_sums
        for state in checkpoint.cohorts:
            cohort = self._add_cohort(state.plan, state.robots, state.site)
            cohort.asked, cohort.trained, cohort.closed = state.asked, state.trained, state.closed
            cohort.heard.update(state.heard)
            cohort.refusals = dict(state.refusals)
            if state.pending:
                self.history.append(state.pending)

    def run(self, grid: Grid) -> None:
        timing = self._settings.cohorts
        dispatcher = MessageDispatcher(
            grid=grid,
            nodes=self._pool.nodes,
            clock=self._pool.clock,
            patience_s=timing.patience_s,
            deadline_s=timing.deadline_s,
            present=self._pool.present,
        )
        if not self.cohorts:
            dispatcher.run([self._gather()])

        def run_job(job: ActiveJob) -> None:
            dispatcher.run(self._ask_cohort(job, number) for number in range(len(self.cohorts)))

        self._carry_out(run_job)

    @abstractmethod
    def _plan_for(self, robots: int) -> Plan: ...

    @abstractmethod
    def _carry_out(self, run_job: Callable[[ActiveJob], None]) -> None:
        """Run the jobs in order. `run_job` returns when no cohort has more to give a job."""

    def _preconditioner(self) -> Whitening | None:
        return None

    def _groups(self, robots: Sequence[str]) -> list[tuple[list[str], str | None]]:
        """Divide robots into cohorts, each with the site that it stands for, if any.

        Robots that answer at about the same time charge together, and so share a cohort.
        """
        size, buffer = self._settings.cohorts.size, self._settings.cohorts.buffer
        groups = cohorts_by_shift(self._answered_s, size, buffer) if size else [list(robots)]
        return [(group, None) for group in groups]

    def _gather(self) -> Steps[None]:
        size, buffer = self._settings.cohorts.size, self._settings.cohorts.buffer
        while (ready := len(self._pool.present())) < self._quorum():
            if (allowed := len(self._pool.nodes())) < (size or 1):
                raise RefusedError(f"{allowed} robots may take part, and it takes {size or 1}")
            self._callbacks.waiting(_waiting_for(ready, self._quorum()))
            yield Pause()
        calls = dict.fromkeys(self._pool.nodes(), ReadinessProbe(purpose=self.purpose))
        call = Broadcast(calls, Ready, self._quorum(), self._note_answer, awaits_absent=True)
        if size:
            expected = set(self._pool.seen_within(self._settings.cohorts.deadline_s))

            def has_enough(silent: Collection[str]) -> bool:
                awaited = len(expected.intersection(silent))
                return not may_add_a_cohort(self._answered_s, awaited, self._now_s(), size, buffer)

            call.has_enough = has_enough
            yield call
        else:
            yield from ask_with_retries(call)
        call.require(size or 1)
        if len(groups := self._groups(call.accepted)) < buffer:
            raise InputError(f"a buffer of {buffer} needs as many cohorts")
        plans = [self._plan_for(len(robots)) for robots, _ in groups]
        for plan, (robots, site) in zip(plans, groups, strict=True):
            self._add_cohort(plan, robots, site)

    def _note_answer(self, robot: str, reply: Ready) -> None:
        self._answered_s[robot] = self._now_s()

    def _now_s(self) -> float:
        return self._pool.clock.now().timestamp()

    def _quorum(self) -> int:
        return quorum(self._settings, len(self._pool.nodes()))

    def _add_cohort(self, plan: Plan, robots: Sequence[str], site: str | None) -> Cohort:
        noise = self._pool.central_noise or Keystream()
        self.cohorts.append(Cohort(plan, robots, noise, self._preconditioner(), site))
        return self.cohorts[-1]

    def _await_quorum(self, cohort: Cohort, policies: NeededPolicies | None) -> Steps[None]:
        """Wait until a quorum of the cohort is in one session, and has built the job's policies.

        A lone cohort takes any robot.
        """
        plan, attendance, offers = cohort.plan, cohort.attendance, 0
        while True:
            nodes, present = self._pool.nodes(), self._pool.present()
            allowed = [robot for robot in cohort.robots if robot in nodes]
            if len(self.cohorts) == 1 and cohort.site is None:
                allowed = list(dict.fromkeys([*allowed, *nodes]))
            step = next_step(attendance, allowed, present, plan.survivors)
            if step.action == "give up":
                causes = ", ".join(sorted(cohort.objections)) or "no consent, or isolated"
                raise RefusedError(
                    f"{len(step.robots)} robots are left, and a round takes {plan.survivors} "
                    f"(the others: {causes})"
                )
            if step.action == "sum":
                if (yield from cohort.supply(policies, step.robots)):
                    return
                offers += 1
                if self._pool.silence_lasts and offers > _MOST_OFFERS:
                    raise RefusedError("too few robots answered when they were sent the policy")
            if step.action == "open":
                # Those that find no place are not newcomers at the next round.
                attendance.invited.update({robot: present[robot] for robot in step.robots})
                invited = {robot: present[robot] for robot in step.robots[: plan.cohort]}
                try:
                    yield from cohort.open(self._pool.fleet_key, invited)
                    if (yield from cohort.supply(policies, cohort.in_session)):
                        return
                except RefusedError:
                    is_silence = attendance.declined.isdisjoint(invited)
                    if self._pool.silence_lasts and is_silence and nodes == self._pool.nodes():
                        raise
            self._callbacks.waiting(_waiting_for(len(step.robots), plan.survivors))
            yield Pause()

    def _ask_cohort(self, job: ActiveJob, number: int) -> Steps[None]:
        cohort = self.cohorts[number]
        while job.sums_wanted(number, cohort):
            facts: dict[str, Any] = {"cohort": number, "job": job.name, "steps": self.steps}
            try:
                yield from self._await_quorum(cohort, job.policies)
            except RefusedError as error:
                if len(self.cohorts) == 1:
                    raise  # the run can be resumed
                self._record(job, facts | {"failure": str(error)})
                return
            query = job.ask(number, cohort)
            facts |= query.facts
            lost = self._sum_record(facts | {"failure": "it was cut short"})
            self._pending[number] = cohort.asked + 1, lost
            self.asked_robots |= self._pool.nodes().keys() & cohort.members
            self._callbacks.asking(self)
            try:
                total = yield from cohort.sum(
                    query.kind, query.size, singles=query.singles, **query.fields
                )
            except RefusedError as error:
                self._record(job, facts | {"failure": str(error)})
            else:
                outcome = job.take(number, cohort, query, total)
                self._record(job, facts | outcome | {"robots": len(total.robots)})

    def _record(self, job: ActiveJob, facts: dict[str, Any]) -> None:
        self._pending.pop(facts["cohort"], None)
        self.history.append(self._sum_record(facts))
        self._callbacks.summed(self)
        done = sum(record.job == job.name for record in self.history)
        left = sum(job.sums_wanted(number, cohort) for number, cohort in enumerate(self.cohorts))
        self._progress(job.name.capitalize(), done, done + left)

    def _sum_record(self, facts: dict[str, Any]) -> SumRecord:
        return SumRecord.model_validate({"time": self._pool.clock.now()} | facts)

    def _first_failure(self) -> str:
        return next((record.failure for record in self.history if record.failure), "none was left")


def quorum(run: RunSettings, allowed: int) -> int:
    """How many robots must be ready at once for a run to begin."""
    secure = run.privacy and run.privacy.mode == "distributed"
    return run.cohorts.size or max(
        math.ceil(allowed * 2 / 3), min(allowed, SMALLEST_COHORT) if secure else 0, 1
    )


def _waiting_for(ready: int, needed: int) -> str:
    return f"waiting for robots: {ready} ready, and it takes {needed}"


def server_app(run: FederatedRun) -> ServerApp:
    """The Flower app that carries out a run."""
    app = ServerApp()
    app.main()(lambda grid, context: run.run(grid))
    return app
