"""A training run: gather cohorts, and turn their sums into steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from flwr.serverapp import Grid

from covey.core.clock import Clock
from covey.core.errors import InputError, RefusedError
from covey.core.policy import Architecture, ModelSpec
from covey.core.progress import Progress, silent
from covey.core.spend import Spend
from covey.core.values import Array, Value
from covey.core.whitening import Whitening
from covey.privacy.layout import STATISTICS, Layout, Reading
from covey.privacy.plan import Plan
from covey.privacy.protocol import Learn, Ready, RollCall
from covey.privacy.randomness import Keystream
from covey.server.training import normaliser
from covey.server.training.cohort import Cohort, Total
from covey.server.training.exchange import Exchange, Steps, Switchboard, insist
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
    central_noise: Keystream | None = None  # only the lab gives it


class SumRecord(Value):
    time: datetime
    cohort: int
    steps: int  # that the server had taken when it asked
    robots: int = 0
    clip_norm: float
    score: float | None = None  # the mean held-out loss, each capped
    score_noise: float | None = None
    failure: str | None = None


class Training:
    """After `run`, `model` and `weights` are the result."""

    def __init__(
        self, run: RunFile, start: Start | Blank, roll: Roll, progress: Progress = silent
    ) -> None:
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

    def run(self, grid: Grid) -> None:
        timing = self.settings.cohorts
        board = Switchboard(
            grid=grid,
            nodes=self._roll.nodes,
            clock=self._roll.clock,
            patience_s=timing.patience_s,
            deadline_s=timing.deadline_s,
        )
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
        calls = dict.fromkeys(self._roll.nodes(), RollCall())
        call = Exchange(calls, Ready, len(calls) if size else math.ceil(len(calls) * 2 / 3))
        yield from [call] if size else insist(call)
        call.require(size or 1)
        groups = np.array_split(call.accepted, len(call.accepted) // size if size else 1)
        if len(groups) < run.cohorts.buffer:
            raise InputError(f"a buffer of {run.cohorts.buffer} needs as many cohorts")
        factors = self._whitening.flat() if self._whitening else np.zeros(0, dtype=np.float32)
        stream = self._roll.central_noise or Keystream()
        for group in groups:
            surveys = normaliser.SURVEYS if self._blank and not self._cohorts else 0
            plan = run.plan(len(group), surveys)
            self._cohorts.append(Cohort(plan, group.tolist(), factors, stream))
        if self._blank:
            yield from self._cohorts[0].open(self._roll.fleet_key)
            self.model = architecture = yield from normaliser.survey(self._cohorts[0], self._blank)
            self.weights = architecture.initial_weights(np.random.default_rng(self._blank.seed))

    def _lead(self, number: int) -> Steps[None]:
        cohort, run = self._cohorts[number], self.settings
        try:
            if not cohort.is_open:
                yield from cohort.open(self._roll.fleet_key)
        except RefusedError as error:
            self._record(number, self.steps, self._clip_norm, failure=str(error))
            return
        while cohort.sums_left:
            train = cohort.sums_left > (run.held_out > 0)
            asked_at, clip_norm = self.steps, self._clip_norm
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
            if train:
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
            self._step()
        # Andrew et al. 2021: when too many rows pass unclipped, the norm shrinks.
        adapted = self._clip_norm * math.exp(
            -self.settings.clipping.rate * reading.excess_unclipped
        )
        self._clip_norm = min(max(adapted, 1e-9), 1e9)

    def _step(self) -> None:
        update, noise = self._buffer.drain()
        planned = math.ceil(self.settings.rounds * len(self._cohorts) / self._buffer.size)
        now = Round(number=self.steps + 1, planned=planned, noise=noise, clip_norm=self._clip_norm)
        with np.errstate(all="ignore"):
            step = np.asarray(scheduled_step(self._strategy, update, self._state, now), np.float32)
            if step.shape == self.weights.shape:
                weights = self.weights + (self._whitening(step) if self._whitening else step)
        if step.shape != self.weights.shape or not np.isfinite(weights).all():
            raise RefusedError(
                f"{self.settings.strategy.name} gave a step of the wrong shape or of no finite "
                f"size in round {now.number}; check its learning rate"
            )
        self.weights, self.steps = weights, self.steps + 1

    def _record(self, cohort: int, steps: int, clip_norm: float, **outcome: object) -> None:
        fields = {"cohort": cohort, "steps": steps, "clip_norm": clip_norm} | outcome
        self.history.append(SumRecord.model_validate({"time": self._roll.clock.now()} | fields))
        left = sum(each.sums_left for each in self._cohorts)
        self._progress("Training", len(self.history), len(self.history) + left)
