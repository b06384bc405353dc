"""Size a new policy to data that the server never sees, by three noised and charged surveys."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from covey.core.errors import InputError, RefusedError
from covey.core.policy import MAX_PARAMETERS, Architecture
from covey.core.values import Array
from covey.privacy.protocol import Survey
from covey.privacy.survey import OCTAVES, VOTES
from covey.server.training.cohort import Cohort
from covey.server.training.exchange import Steps

SURVEYS = 3
_LEAST_SPREAD = 0.05  # of the mean, so that a column that barely moves is not blown up


@dataclass(frozen=True, kw_only=True)
class Blank:
    """A perceptron that has yet to be given its normaliser and weights."""

    inputs: int
    outputs: int
    hidden: tuple[int, ...]
    regression: bool  # outputs are in the targets' units, and may be a change from the inputs
    seed: int

    def __post_init__(self) -> None:
        layers = pairwise((self.inputs, *self.hidden, self.outputs))
        if (size := sum((inputs + 1) * outputs for inputs, outputs in layers)) > MAX_PARAMETERS:
            raise InputError(
                f"{size:,} parameters; the limit is {MAX_PARAMETERS:,}. Narrow `hidden`"
            )


def survey(cohort: Cohort, blank: Blank) -> Steps[Architecture]:
    plan, centre = cohort.plan, np.zeros(blank.inputs)

    def ask(statistic: str, size: int, radius: float) -> Steps[tuple[Array, float, int]]:
        question: dict[str, Any] = {
            "statistic": statistic,
            "centre": tuple(centre),
            "radius": radius,
        }
        while True:  # each survey that fails takes the place of a round
            try:
                total = yield from cohort.sum(Survey, size, **question)
                break
            except RefusedError as error:
                if not cohort.sums_left:
                    raise RefusedError(
                        f"the surveys failed until no round was left: {error}"
                    ) from None
        unit = 1.0 if plan.clip == "episode" else plan.episodes / plan.row_length
        robots = len(total.robots)
        return total.vector * unit, plan.sum_noise(robots) * unit, robots * plan.episodes

    votes, noise, planned = yield from ask("magnitudes", VOTES * len(OCTAVES), 1.0)
    inputs, targets, residuals = (_typical(each, noise) for each in votes.reshape(VOTES, -1))
    # Robots may hold fewer episodes than planned. The votes count them, if the noise allows.
    counted, error = votes.sum() / VOTES**0.5, noise * len(OCTAVES) ** 0.5
    episodes = min(planned, max(counted + 2 * error, 1.0))

    radius = 1.5 * inputs * blank.inputs**0.5
    total, noise, _ = yield from ask("mean", blank.inputs, radius)
    trust = max(0.0, 1 - noise**2 / max(np.square(total).mean(), 1e-300))  # James and Stein
    centre = trust * radius * total / episodes

    total, noise, _ = yield from ask("spread", blank.inputs, radius)
    floor = max(2 * noise, _LEAST_SPREAD * total.mean(), 1e-6 * episodes)
    spread = radius * np.maximum(total, floor) / episodes

    residual = blank.regression and blank.outputs <= blank.inputs and residuals < targets
    return Architecture(
        input_offset=tuple(centre),
        input_scale=tuple(1 / spread),
        hidden=blank.hidden,
        outputs=blank.outputs,
        output_scale=(residuals if residual else targets) if blank.regression else 1.0,
        residual=residual,
    )


def _typical(votes: Array, noise: float) -> float:
    """The size that most episodes voted for, or 1 where the noise drowns the votes."""
    peak = int(np.convolve(votes, [1, 2, 1], "same").argmax())
    near = slice(max(peak - 1, 0), peak + 2)
    weights = np.maximum(votes[near] - noise, 0)
    if weights.sum() <= 2 * noise:
        return 1.0
    return float(2 ** np.average(OCTAVES[near], weights=weights))
