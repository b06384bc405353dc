"""The server's half of training: send the weights, and turn the cohorts' sums into steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import RefusedError
from covey.core.learning.objective import Objective
from covey.core.model.whitening import Unchanged, Whitening, plain_coordinates
from covey.core.policy.spec import GraphSpec, ModelSpec
from covey.core.values import Array
from covey.privacy.dp.layout import STATISTICS, DecodedSum, HeldOutScore, UpdateLayout
from covey.privacy.dp.messages import TrainingRequest
from covey.server.training.checkpoint import RunCheckpoint, SumRecord
from covey.server.training.cohort import Cohort, CohortTotal
from covey.server.training.federated_run import SumQuery
from covey.server.training.offers import NeededPolicies
from covey.server.training.run_file import RunFile
from covey.strategies.base import PublicData, Round, scheduled_step
from covey.strategies.buffer import Buffer
from covey.strategies.public_norms import public_norms

_CLIP_NORM, _SCORE_CAP = 1.0, 2.0  # where neither the run file nor public episodes give one
_GRAPH_CLIP_NORM = 0.1  # with no preconditioner: that of an error of a tenth of the outputs' size
_CAP_FACTOR = 4.0  # by which the score's cap moves
_MOST_CAPPED = 0.1  # with a larger share of episodes shown to be at the cap, there is no score


@dataclass(frozen=True, kw_only=True)
class InitialModel:
    model: ModelSpec
    weights: Array
    public: PublicData | None = None


class Optimiser:
    """The job of training. `weights` is its result."""

    name = "training"

    def __init__(
        self,
        run: RunFile,
        start: InitialModel,
        cohorts: Sequence[Cohort],
        history: Sequence[SumRecord],
    ) -> None:
        """`cohorts` and `history` are the run's own lists, which grow as it goes."""
        self._run, self._cohorts, self._history = run, cohorts, history
        self._strategy, task = run.configured_strategy, run.configured_task
        self.model, self.weights = start.model, start.weights.astype(np.float32)
        self.policies = NeededPolicies.to_train(self.model)
        guidance = self._strategy.guidance(self.model, self.weights, task, start.public)
        self.whitening: Whitening | None = guidance.whitening if guidance else None
        self._coordinates = self.whitening or plain_coordinates(self.model)
        self._state: dict[str, Array] = dict(guidance.state) if guidance else {}
        self._drift_share = guidance.drift_share if guidance else 1.0
        self._buffer = Buffer(run.cohorts.buffer)
        self._latest: dict[str, Any] = {}  # what a `Round` says of the newest sum
        self.steps = 0

        gradient = loss = None
        if start.public and start.public.episodes:
            objective = Objective(self.model, task, run.examples, run.window, seed=lambda: 0)
            gradient, loss = public_norms(
                objective, self.weights, start.public.episodes, self._coordinates
            )
        if gradient and run.clip == "update":
            gradient *= self._strategy.local.learning_rate * self._strategy.local.steps
        in_own_units = isinstance(self.model, GraphSpec) and not self.whitening
        usual_norm = _GRAPH_CLIP_NORM if in_own_units else _CLIP_NORM
        self._clip_norm = run.clipping.norm or gradient or usual_norm
        self._score_cap = run.score_cap or (loss and 2 * _CAP_FACTOR * loss) or _SCORE_CAP

    def state(self) -> dict[str, Any]:
        """Its fields of a checkpoint."""
        return {
            "steps": self.steps,
            "clip_norm": self._clip_norm,
            "score_cap": self._score_cap,
            "buffer_variance": self._buffer.variance,
        }

    def arrays(self) -> dict[str, Array]:
        state = {f"state.{name}": values for name, values in self._state.items()}
        return {"weights": self.weights, "buffer": np.array(self._buffer.updates), **state}

    def restore(self, checkpoint: RunCheckpoint, arrays: Mapping[str, Array]) -> None:
        self.steps, self._clip_norm = checkpoint.steps, checkpoint.clip_norm or self._clip_norm
        self._score_cap = checkpoint.score_cap or self._score_cap
        if arrays:
            self.weights = arrays["weights"]
            self._buffer.updates = list(arrays["buffer"])
            self._buffer.variance = checkpoint.buffer_variance
            self._state = {
                name.removeprefix("state."): values
                for name, values in arrays.items()
                if name.startswith("state.")
            }

    def sums_wanted(self, number: int, cohort: Cohort) -> int:
        """The rounds that are left, and one sum that only scores their result."""
        scored = any(record.cohort == number and record.only_scored for record in self._history)
        scores = cohort.plan.held_out and not scored and cohort.sums_left > cohort.plan.evaluations
        return self._rounds_left(cohort) + bool(scores)

    def ask(self, number: int, cohort: Cohort) -> SumQuery:
        train = self._rounds_left(cohort) > 0
        fields = {"model": self.model, "weights": self.weights, "train": train}
        return SumQuery(
            kind=TrainingRequest,
            size=(self._coordinates.size if train else 0) + STATISTICS,
            singles=self._strategy.single_updates,
            fields=fields | {"clip_norm": self._clip_norm, "score_cap": self._score_cap},
            facts={"steps": self.steps, "clip_norm": self._clip_norm},
        )

    def take(
        self, number: int, cohort: Cohort, query: SumQuery, total: CohortTotal
    ) -> dict[str, Any]:
        layout, clip_norm = UpdateLayout(cohort.plan), query.fields["clip_norm"]
        reading = layout.read(total.vector, len(total.robots), clip_norm)
        facts = self._scored(reading.score, query.fields["score_cap"]) if reading.score else {}
        if query.fields["train"]:
            cohort.trained += 1
            rows = len(total.robots) * cohort.plan.rows
            if cohort.plan.counts_rows:
                facts |= {"rows": rows * reading.filled, "rows_noise": rows * reading.filled_noise}
            self._latest = {
                "robots": total.robots,
                "rows": rows,
                "filled": reading.filled,
                "filled_noise": reading.filled_noise,
            }
            staleness = self.steps - query.facts["steps"]
            self._learn(reading, total, layout.update_unit(clip_norm), staleness)
        return facts | {"only_scored": not query.fields["train"]}

    def finish(self) -> None:
        """Take a last step with a buffer that never filled."""
        if len(self._buffer):
            self._step()

    def _rounds_left(self, cohort: Cohort) -> int:
        spare = cohort.sums_left - cohort.plan.sums_after_rounds
        return max(min(self._run.rounds - cohort.trained, spare), 0)

    def _scored(self, score: HeldOutScore, cap: float) -> dict[str, Any]:
        """The cap follows the losses. A mean that it has cut down is not shown as a score."""
        facts: dict[str, Any] = {"score_cap": cap, "capped": score.capped}
        at_cap = score.capped - 2 * score.capped_noise > _MOST_CAPPED
        if at_cap or score.mean > 0.6:
            self._score_cap = min(cap * _CAP_FACTOR, 1e30)
            return facts
        if score.mean + 2 * score.noise < 1 / _CAP_FACTOR**2:
            self._score_cap = max(cap / 2, 1e-30)
        return facts | {"score": score.mean * cap, "score_noise": score.noise * cap}

    def _learn(self, reading: DecodedSum, total: CohortTotal, unit: float, staleness: int) -> None:
        update = reading.update
        if total.singles:
            update = self._strategy.combine([unit * own[:-STATISTICS] for own in total.singles])
        self._buffer.add(update, reading.noise, staleness)
        if len(self._buffer) == self._buffer.size:
            self._step()
        # Andrew et al. 2021: when too many rows pass unclipped, the norm shrinks.
        adapted = self._clip_norm * math.exp(-self._run.clipping.rate * reading.excess_unclipped)
        self._clip_norm = min(max(adapted, 1e-9), 1e9)

    def _step(self) -> None:
        update, noise = self._buffer.drain()
        now = Round(
            number=self.steps + 1,
            planned=math.ceil(self._run.rounds * len(self._cohorts) / self._buffer.size),
            noise=noise,
            clip_norm=self._clip_norm,
            weights=self.weights,
            model=self.model,
            drift_share=self._drift_share,
            **self._latest,
        )
        coordinates = self._coordinates
        if self._strategy.real_weights:
            update, coordinates = coordinates.to_weights(update), Unchanged(self.model.parameters)
        with np.errstate(all="ignore"):
            step = np.asarray(scheduled_step(self._strategy, update, self._state, now), np.float32)
            fits = step.shape == (coordinates.size,)
            weights = self.weights + coordinates.to_weights(step) if fits else None
        if weights is None or not np.isfinite(weights).all():
            raise RefusedError(
                f"{self._run.strategy.name} gave a step of the wrong shape or of no finite "
                f"size in round {now.number}; check its learning rate"
            )
        self.weights, self.steps = weights, self.steps + 1
