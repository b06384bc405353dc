"""Find what a Flower strategy needs by trying it on made-up weights, before privacy is spent."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

from covey.core.errors import RefusedError
from covey.core.policy.spec import MlpSpec
from covey.core.values import Array
from covey.strategies.flower.one_round import FlowerRound, fewest_robots, printing_to, shapes_of
from covey.strategies.flower.replies import COUNT_KEY, NeedsSingleUpdatesError
from covey.strategies.flower.state import Attributes

_MODEL = MlpSpec(input_offset=(0, 0), input_scale=(1, 1), hidden=(3, 3, 3), outputs=2)
_ROBOTS, _FEW_ROUNDS, _MOST_ROUNDS = 10, 2, 100
_MANY_EXAMPLES = 2**14  # a power of two, which cancels exactly in a weighted mean
_UNSUPPORTED: dict[tuple[type, ...], str] = {
    (DifferentialPrivacyFixedClippingBase, DifferentialPrivacyAdaptiveBase): (
        "Flower's privacy wrappers add clipping and noise that Covey does not account for; "
        "name the strategy inside, and set [privacy] and [clipping]"
    ),
    (flower.FedXgbBagging, flower.FedXgbCyclic): (
        "it combines XGBoost trees, and robots train the weights of a network; use another strategy"
    ),
    (flower.QFedAvg,): "it needs each robot's loss, which robots never send; use another strategy",
}


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a strategy asks of a run."""

    single_updates: bool
    proximal: float  # the weight of the proximal term in each robot's loss
    fewest_robots: int

    def require_same_proximal(self, proximal: float) -> None:
        if proximal != self.proximal:
            raise RefusedError("it changes proximal-mu, which is fixed when a run begins")


def find_needs(make: Callable[[], Attributes]) -> Needs:
    """Try new instances for a few rounds. Raises `RefusedError` as a run would."""
    try:
        return dry_run(make, _FEW_ROUNDS, single_updates=False)[0]
    except NeedsSingleUpdatesError:
        pass
    again = partial(dry_run, make, _FEW_ROUNDS, single_updates=True)
    needs, weights = again()
    if not np.allclose(weights, again(examples=_MANY_EXAMPLES)[1], equal_nan=True):
        is_random = not np.allclose(weights, again()[1], equal_nan=True)
        if not is_random:
            raise RefusedError(
                f"it uses {COUNT_KEY} for more than weighing robots against each other, but "
                "robots never send their counts of examples; use a strategy that needs only weights"
            )
    return needs


def dry_run(
    make: Callable[[], Attributes], rounds: int, *, single_updates: bool, examples: int = 1
) -> tuple[Needs, Array]:
    """Run a new instance, and give its last weights. Raises `RefusedError` as a run would."""
    rng, needs = np.random.default_rng(0), None
    weights = rng.standard_normal(_MODEL.parameters, np.float32)
    with printing_to(io.StringIO()):
        attributes = make()
        strategy = attributes.strategy
        for value in vars(strategy).values():
            if isinstance(value, flower.Strategy):
                require_supported(type(value))
        fewest = fewest_robots(strategy)
        nodes = range(1, 1 + max(_ROBOTS, fewest))
        for number in range(1, 1 + min(rounds, _MOST_ROUNDS)):
            updates = 0.01 * rng.standard_normal((len(nodes), len(weights)), np.float32)
            flower_round = FlowerRound(strategy, number, shapes_of(_MODEL), nodes)
            result = flower_round.run(weights, updates if single_updates else updates[0], examples)
            if result is not None:
                weights = result.astype(np.float32)
            needs = needs or Needs(
                single_updates=single_updates, proximal=flower_round.proximal, fewest_robots=fewest
            )
            needs.require_same_proximal(flower_round.proximal)
            attributes.save()
    assert needs
    return needs, weights


def require_supported(kind: type[flower.Strategy]) -> None:
    """Refuse a class that no options can make fit for a fleet."""
    for bases, reason in _UNSUPPORTED.items():
        if issubclass(kind, bases):
            raise RefusedError(reason)
    if kind.start is not flower.Strategy.start:
        raise RefusedError(
            "it overrides start, but Covey runs the rounds itself; "
            "move that work into configure_train or aggregate_train"
        )
