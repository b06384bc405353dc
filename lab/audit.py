"""Attack a real training run, to check its epsilon from outside (after Nasr et al. 2023).

Each canary is an episode whose gradient, three times too long, falls on a weight of its own. A coin
decides whether it has a correction, and so whether it contributes. The attacker reads the trained
weights and guesses each coin. The run is the worst that the plan allows: as many robots drop out
and collude as may.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from covey.core.data.dataset import UNDATED
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, Episode
from covey.core.policy.spec import MlpSpec
from covey.core.policy.spend import Mode, Spend
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, Value
from covey.lab.grid import Delivery
from covey.lab.simulate import settings, simulation
from covey.lab.simulate.hosts import this_process
from covey.lab.simulate.problem import Shards
from covey.lab.simulate.robots import VirtualRobotSpec
from covey.privacy.dp.accounting import epsilon_for
from covey.server.training.optimiser import InitialModel
from covey.simulation.evidence import intervals

CONFIDENCE = 0.999
_INPUTS, _OUTPUTS = 96, 64
_ROUNDS = 3
_RATE = 1e-9  # so that the weights add up the releases, and the gradients never change
_INPUT, _GRADIENT = 100.0, 3.0  # a large input keeps the canary off the shared bias
_HONEST = 6


class Audit(Value):
    claimed_epsilon: float
    lower_bound: float
    confidence: float = CONFIDENCE
    canaries: int
    false_positives: int
    false_negatives: int
    privacy: Spend

    @property
    def passed(self) -> bool:
        return self.lower_bound <= self.claimed_epsilon


def audit(
    seed: int | None = None,
    *,
    epsilon: float = 8.0,
    mode: Mode = "distributed",
    progress: Progress = silent,
) -> Audit:
    """Attack a real training run with canary episodes, to check the `epsilon` that it claims.

    Returns the lower bound on epsilon that the attack proves in this privacy `mode`. `passed` says
    that it is within the claim. A `seed` makes the canaries and the noise repeatable.

        audit(seed=1, epsilon=4.0).passed
    """
    # Local noise must protect a robot's own message, so there the robot is alone.
    honest = 1 if mode == "local" else _HONEST
    others = ["colludes"] * 2 + ["leaves"] * 4 if mode == "distributed" else []
    present = np.random.default_rng(seed).random(_INPUTS * _OUTPUTS) < 0.5
    canaries = [_canary(*divmod(weight, _INPUTS), coin) for weight, coin in enumerate(present)]
    fields = {
        "rounds": _ROUNDS,
        "episodes": len(canaries) // honest,
        "strategy": {"name": "fedsgd", "learning_rate": _RATE, "momentum": 0},
        "privacy": {"epsilon": epsilon, "mode": mode},
        "simulation": {"robots": honest + len(others), "seed": seed},
    }
    run = settings.resolve(fields, "the audit")
    model = MlpSpec(
        input_offset=(0,) * _INPUTS, input_scale=(1,) * _INPUTS, hidden=(), outputs=_OUTPUTS
    )
    shards = [canaries[robot::honest] for robot in range(honest)] + [[] for _ in others]

    def host(specs: Sequence[VirtualRobotSpec]) -> AbstractContextManager[Delivery]:
        faults = zip(specs, [None] * honest + others, strict=True)
        return this_process([replace(spec, fault=fault) for spec, fault in faults])

    start = InitialModel(model=model, weights=np.zeros(model.parameters))
    training = simulation.train(run, Shards(shards, start), host, progress)
    assert training.spend is not None

    # The threshold is fixed beforehand: half of what a canary that is clipped adds to its weight.
    signal = _RATE * sum(
        1 / (record.robots * run.episodes) for record in training.history if record.robots
    )
    guessed = training.weights[: len(canaries)] > signal / 2
    return Audit(
        claimed_epsilon=epsilon,
        lower_bound=lower_bound(present, guessed, training.spend.delta),
        canaries=len(canaries),
        false_positives=int((guessed & ~present).sum()),
        false_negatives=int((present & ~guessed).sum()),
        privacy=training.spend,
    )


def lower_bound(present: Array, guessed: Array, delta: float) -> float:
    """The least epsilon of a Gaussian mechanism that would let so few guesses be wrong."""
    separation = 0.0
    for wrong in guessed[~present], ~guessed[present]:
        rate = intervals.share(int(wrong.sum()), len(wrong), (1 - CONFIDENCE) / 2).high
        separation -= float(ndtri(rate))
    return epsilon_for(max(separation, 0.0) ** 2, delta)


def _canary(output: int, column: int, present: bool) -> Episode:
    channels = {
        OBSERVATION: _INPUT * np.eye(1, _INPUTS, column),
        ACTION: _GRADIENT / _INPUT * np.eye(1, _OUTPUTS, output),
        OPERATOR: np.full((1, 1), float(present)),
    }
    return Episode(UNDATED, channels)
