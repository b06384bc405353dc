"""A training run: gather cohorts, and turn their sums into steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from flwr.serverapp import Grid

from covey.core.clock import Clock
from covey.core.errors import InputError, RefusedError
from covey.core.policy import Architecture, ModelSpec
from covey.core.progress import Progress, silent
from covey.core.spend import Spend
from covey.core.values import Array
from covey.core.whitening import Whitening
from covey.privacy.layout import STATISTICS, Layout, Reading
from covey.privacy.plan import SMALLEST_COHORT, Plan
from covey.privacy.protocol import Learn, Ready, RollCall
from covey.privacy.randomness import Keystream
from covey.server.training import normaliser
from covey.server.training.checkpoint import Checkpoint, CohortState, SumRecord
from covey.server.training.cohort import Cohort, Total
from covey.server.training.exchange import Exchange, Pause, Steps, Switchboard, insist
from covey.server.training.muster import Present, muster
from covey.server.training.normaliser import Blank
from covey.server.training.run_file import RunFile
from covey.strategies.base import Round, scheduled_step
from covey.strategies.buffer import Buffer
from covey.strategies.preconditioner import preconditioner


@dataclass(frozen=True, kw_only=True)
class Start:
    model: ModelSpec
    weights: Array
    public: Array | None = None  # observations that belong to no robot, for the preconditioner


@dataclass(frozen=True, kw_only=True)
class Roll:
    """The fleet, as a run sees it."""

    nodes: Callable[[], Mapping[str, int]]  # of the robots whose owners consent now
    fleet_key: bytes
    clock: Clock
    present: Callable[[], Present] | None = None  # where robots connect over a network
    central_noise: Keystream | None = None  # only the lab gives it


class Journal:
    """Hears what a run does. Whatever it raises ends the run."""

    def waiting(self, reason: str) -> None:
        """No sum is under way."""

    def asking(self, training: "Training") -> None:
        """The checkpoint counts a sum that no robot has been asked yet."""

    def summed(self, training: "Training") -> None:
        """A sum has ended, well or badly."""


class Training:
    """After `run`, `model` and `weights` are the result."""

    def __init__(
        self,
        run: RunFile,
        start: Start | Blank,
        roll: Roll,
        progress: Progress = silent,
        journal: Journal | None = None,
    ) -> None:
        self._journal = journal or Journal()
        self.settings, self._roll, self._progress = run, roll, progress
        self._strategy = run.configured_strategy
        self._blank = start if isinstance(start, Blank) else None
        self._whitening: Whitening | None = None
        if isinstance(start, Start):
            self.model, self.weights = start.model, start.weights.astype(np.float32)
            public = start.public if self._strategy.precondition else None
            if public is not None and isinstance(start.model, Architecture):
                self._whitening = preconditioner(start.model, start.weights, public)
        self._cohorts: list[Cohort] = []
        self._state: dict[str, Array] = {}
        self._buffer = Buffer(run.cohorts.buffer)
        self._clip_norm = run.clipping.norm
        self._pending: dict[int, tuple[int, SumRecord]] = {}  # by cohort, with the sums asked
        self.steps = 0
        self.history: list[SumRecord] = []

    @property
    def plan(self) -> Plan:
        """The first cohort's, which makes the most releases."""
        return self._cohorts[0].plan

    @property
    def spend(self) -> Spend | None:
        return self.plan.spend()

    @property
    def participants(self) -> list[str]:
        return sorted(robot for cohort in self._cohorts for robot in cohort.heard)

    def checkpoint(self) -> Checkpoint:
        cohorts = [
            CohortState(
                plan=each.plan,
                robots=tuple(each.robots),
                asked=self._pending[number][0] if number in self._pending else each.asked,
                trained=each.trained,
                heard=tuple(sorted(each.heard)),
                pending=self._pending[number][1] if number in self._pending else None,
            )
            for number, each in enumerate(self._cohorts)
        ]
        return Checkpoint(
            cohorts=tuple(cohorts),
            steps=self.steps,
            clip_norm=self._clip_norm,
            buffer_variance=self._buffer.variance,
            history=tuple(self.history),
        )

    def arrays(self) -> dict[str, Array]:
        """The rest of a checkpoint. They change only when a sum has ended."""
        state = {f"state.{name}": each for name, each in self._state.items()}
        return {"weights": self.weights, "buffer": np.array(self._buffer.updates), **state}

    def restore(self, checkpoint: Checkpoint, arrays: Mapping[str, Array]) -> None:
        self.steps, self._clip_norm = checkpoint.steps, checkpoint.clip_norm
        self.history = list(checkpoint.history)
        for each in checkpoint.cohorts:
            cohort = self._add_cohort(each.plan, each.robots)
            cohort.asked, cohort.trained = each.asked, each.trained
            cohort.heard.update(each.heard)
            self.history += [each.pending] if each.pending else []
        if arrays:
            self.weights = arrays["weights"]
            self._buffer.updates = list(arrays["buffer"])
            self._buffer.variance = checkpoint.buffer_variance
            self._state = {
                name.removeprefix("state."): each
                for name, each in arrays.items()
                if name.startswith("state.")
            }

    def run(self, grid: Grid) -> None:
        timing = self.settings.cohorts
        board = Switchboard(
            grid=grid,
            nodes=self._roll.nodes,
            clock=self._roll.clock,
            patience_s=timing.patience_s,
            deadline_s=timing.deadline_s,
            present=self._roll.present,
        )
        if not self._cohorts:
            board.run([self._gather()])
        board.run([self._lead(number) for number in range(len(self._cohorts))])
        if len(self._buffer):
            self._step()
        if not self.steps:
            cause = self.history[0].failure if self.history else "the surveys used them all"
            raise RefusedError(f"no round was completed: {cause}")

    def _gather(self) -> Steps[None]:
        """Robots that answer at about the same time charge together, and share a cohort."""
        run, size = self.settings, self.settings.cohorts.size
        while (present := self._roll.present) and len(present()) < self._quorum():
            if (allowed := len(self._roll.nodes())) < (size or 1):
                raise RefusedError(f"{allowed} robots may train, and it takes {size or 1}")
            self._journal.waiting(_waiting_for(len(present()), self._quorum()))
            yield Pause()
        calls = dict.fromkeys(self._roll.nodes(), RollCall())
        call = Exchange(calls, Ready, len(calls) if size else self._quorum(), awaits_absent=True)
        yield from [call] if size or present else insist(call)
        call.require(size or 1)
        groups = np.array_split(call.accepted, len(call.accepted) // size if size else 1)
        if len(groups) < run.cohorts.buffer:
            raise InputError(f"a buffer of {run.cohorts.buffer} needs as many cohorts")
        for group in groups:
            surveys = normaliser.SURVEYS if self._blank and not self._cohorts else 0
            self._add_cohort(run.plan(len(group), surveys), group.tolist())
        if self._blank:
            yield from self._cohorts[0].open(self._roll.fleet_key)
            self.model = architecture = yield from normaliser.survey(self._cohorts[0], self._blank)
            self.weights = architecture.initial_weights(np.random.default_rng(self._blank.seed))

    def _quorum(self) -> int:
        allowed = len(self._roll.nodes())
        return quorum(self.settings, allowed) if self._roll.present else math.ceil(allowed * 2 / 3)

    def _add_cohort(self, plan: Plan, robots: Sequence[str]) -> Cohort:
        factors = self._whitening.flat() if self._whitening else np.zeros(0, dtype=np.float32)
        self._cohorts.append(Cohort(plan, robots, factors, self._roll.central_noise or Keystream()))
        return self._cohorts[-1]

    def _muster(self, cohort: Cohort, present: Callable[[], Present]) -> Steps[None]:
        """Wait until a quorum of the cohort is in one session. A lone cohort takes any robot."""
        plan = cohort.plan
        while True:
            nodes, here = self._roll.nodes(), present()
            allowed = [each for each in cohort.robots if each in nodes]
            if len(self._cohorts) == 1:
                allowed = list(dict.fromkeys([*allowed, *nodes]))
            found = muster(cohort.attendance, allowed, here, plan.survivors)
            full = len(found.robots) > plan.cohort
            if found.action == "give up":
                causes = ", ".join(sorted(cohort.objections)) or "no consent, or isolated"
                raise RefusedError(
                    f"{len(found.robots)} robots are left, and a round takes {plan.survivors} "
                    f"(the others: {causes})"
                )
            if found.action == "sum":
                return
            if found.action == "open":
                if full:  # those that find no place are not newcomers at the next round
                    cohort.attendance.invited.update({each: here[each] for each in found.robots})
                with suppress(RefusedError):
                    invited = {each: here[each] for each in found.robots[: plan.cohort]}
                    yield from cohort.open(self._roll.fleet_key, invited)
                    return
            self._journal.waiting(_waiting_for(len(found.robots), plan.survivors))
            yield Pause()

    def _lead(self, number: int) -> Steps[None]:
        cohort, run, present = self._cohorts[number], self.settings, self._roll.present
        while cohort.sums_left:
            train = cohort.trained < run.rounds and cohort.sums_left > (run.held_out > 0)
            if not (train or run.held_out):
                break
            try:
                if present:
                    yield from self._muster(cohort, present)
                elif not cohort.is_open:
                    yield from cohort.open(self._roll.fleet_key)
            except RefusedError as error:
                if present and len(self._cohorts) == 1:
                    raise  # the run can be resumed
                self._record(number, self.steps, self._clip_norm, failure=str(error))
                return
            asked_at, clip_norm = self.steps, self._clip_norm
            lost = self._sum_record(number, asked_at, clip_norm, failure="it was cut short")
            self._pending[number] = cohort.asked + 1, lost
            self._journal.asking(self)
            try:
                total = yield from cohort.sum(
                    Learn,
                    self.model.parameters * train + STATISTICS,
                    singles=self._strategy.single_updates,
                    model=self.model,
                    weights=self.weights,
                    train=train,
                    clip_norm=clip_norm,
                    score_cap=run.score_cap,
                )
            except RefusedError as error:
                self._record(number, asked_at, clip_norm, failure=str(error))
                continue
            layout = Layout(cohort.plan)
            reading = layout.read(total.vector, len(total.robots), clip_norm)
            if not train:
                cohort.close()
            else:
                cohort.trained += 1
                self._take(reading, total, layout.update_unit(clip_norm), self.steps - asked_at)
            scores = {
                name: value * run.score_cap
                for name in ("score", "score_noise")
                if (value := getattr(reading, name)) is not None
            }
            self._record(number, asked_at, clip_norm, robots=len(total.robots), **scores)

    def _take(self, reading: Reading, total: Total, unit: float, staleness: int) -> None:
        update = reading.update
        if total.singles:
            update = self._strategy.combine([unit * each[:-STATISTICS] for each in total.singles])
        self._buffer.add(update, reading.noise, staleness)
        if len(self._buffer) == self._buffer.size:
            self._step(total.robots)
        # Andrew et al. 2021: when too many rows pass unclipped, the norm shrinks.
        adapted = self._clip_norm * math.exp(
            -self.settings.clipping.rate * reading.excess_unclipped
        )
        self._clip_norm = min(max(adapted, 1e-9), 1e9)

    def _step(self, robots: Sequence[str] = ()) -> None:
        update, noise = self._buffer.drain()
        planned = math.ceil(self.settings.rounds * len(self._cohorts) / self._buffer.size)
        now = Round(
            number=self.steps + 1,
            planned=planned,
            noise=noise,
            clip_norm=self._clip_norm,
            weights=self.weights,
            model=self.model,
            robots=robots,
        )
        whitening = self._whitening
        if whitening and self._strategy.real_weights:
            update, whitening = whitening(update), None
        with np.errstate(all="ignore"):
            step = np.asarray(scheduled_step(self._strategy, update, self._state, now), np.float32)
            if step.shape == self.weights.shape:
                weights = self.weights + (whitening(step) if whitening else step)
        if step.shape != self.weights.shape or not np.isfinite(weights).all():
            raise RefusedError(
                f"{self.settings.strategy.name} gave a step of the wrong shape or of no finite "
                f"size in round {now.number}; check its learning rate"
            )
        self.weights, self.steps = weights, self.steps + 1

    def _record(self, cohort: int, steps: int, clip_norm: float, **outcome: object) -> None:
        self._pending.pop(cohort, None)
        self.history.append(self._sum_record(cohort, steps, clip_norm, **outcome))
        self._journal.summed(self)
        wanted = self.settings.rounds + (self.settings.held_out > 0)
        left = sum(min(each.sums_left, wanted - each.trained) for each in self._cohorts)
        self._progress("Training", len(self.history), len(self.history) + left)

    def _sum_record(self, cohort: int, steps: int, norm: float, **outcome: object) -> SumRecord:
        fields = {"cohort": cohort, "steps": steps, "clip_norm": norm} | outcome
        return SumRecord.model_validate({"time": self._roll.clock.now()} | fields)


def quorum(run: RunFile, allowed: int) -> int:
    """How many real robots must be ready at once for a run to begin."""
    secure = run.privacy and run.privacy.mode == "distributed"
    return run.cohorts.size or max(
        math.ceil(allowed * 2 / 3), min(allowed, SMALLEST_COHORT) if secure else 0, 1
    )


def _waiting_for(ready: int, needed: int) -> str:
    return f"waiting for robots: {ready} ready, and it takes {needed}"
