"""A Flower strategy class, stock or a user's, as a Covey strategy.

What a class needs is found by trying it on made-up weights when the run file is read. Every real
round is checked in the same way, so a class that changes its habits stops the run.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase
from flwr.serverapp.strategy.fedopt import FedOpt
from pydantic import PrivateAttr, model_serializer

from covey.core.errors import InputError, RefusedError
from covey.core.model import model_for
from covey.core.policy import Architecture, ModelSpec
from covey.core.values import Array, sha256
from covey.privacy.plan import LocalWork, Plan
from covey.strategies.averaging import FedAvg
from covey.strategies.base import Round, Strategy, require_single_updates
from covey.strategies.flower import options
from covey.strategies.flower.one_round import FlowerRound, Shapes, fewest_robots, running_flower
from covey.strategies.flower.replies import NeedsSingleUpdatesError, accepting_sealed
from covey.strategies.flower.state import INDEX, Attributes

_log = logging.getLogger(__name__)

_COVEY_OPTIONS = "local_steps", "local_learning_rate", "precondition"
_TRIAL_MODEL = Architecture(input_offset=(0, 0), input_scale=(1, 1), hidden=(3, 3, 3), outputs=2)
_TRIAL_ROUNDS, _TRIAL_ROBOTS = 3, 10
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


class FlowerStrategy(Strategy):
    """Make one with `of`."""

    kind: type[flower.Strategy]
    arguments: dict[str, Any]  # of its constructor
    needs_single_updates: bool = False
    proximal: float = 0.0

    real_weights: ClassVar[bool] = True

    # The instance goes on from round to round, as in Flower, while the state is the one it left.
    _last: tuple[Array, Attributes] | None = PrivateAttr(default=None)

    @classmethod
    def of(cls, kind: type[flower.Strategy], given: Mapping[str, Any]) -> Self:
        """Raises `InputError` or `ValidationError` for bad options, or a class that cannot run."""
        # As for Covey's own: adaptive servers take one gradient, and the others several steps.
        usual = {} if issubclass(kind, FedOpt) else FedAvg().model_dump(include={*_COVEY_OPTIONS})
        own = usual | {name: given[name] for name in _COVEY_OPTIONS if name in given}
        shared = options.parameters(kind)
        theirs = {name: given[name] for name in given if name not in own or name in shared}
        try:
            _require_supported(kind)
            adapter = cls(kind=kind, arguments=options.checked(kind, theirs), **own)
            try:
                return adapter._tried()
            except NeedsSingleUpdatesError:
                return adapter.model_copy(update={"needs_single_updates": True})._tried()
        except RefusedError as error:
            raise InputError(str(error)) from None

    @model_serializer
    def _as_in_a_run_file(self) -> dict[str, Any]:
        return self.arguments | {name: getattr(self, name) for name in _COVEY_OPTIONS}

    @property
    def single_updates(self) -> bool:  # type: ignore[override]
        """A user's class gets them wherever they exist, since it may read them in a later round."""
        return self.needs_single_updates or not self.kind.__module__.startswith("flwr.")

    @property
    def local(self) -> LocalWork:
        return LocalWork(
            steps=self.local_steps, learning_rate=self.local_learning_rate, proximal=self.proximal
        )

    def check_run(self, name: str, plan: Plan, buffer: int) -> None:
        if self.needs_single_updates:
            require_single_updates(name, plan)
        if buffer > 1:
            raise InputError(
                f"{name} is a Flower strategy, which steps after each cohort's sum; "
                "set cohorts.buffer = 1, or use one of Covey's own"
            )

    def combine(self, updates: Sequence[Array]) -> Array:
        """Keep them apart, as [robots, parameters]. Flower's class combines them in `step`."""
        return np.stack(updates)

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        assert round.weights is not None and round.model is not None
        try:
            attributes = self._resume(state)
            nodes = [_node_id(robot) for robot in round.robots]
            now = FlowerRound(attributes.strategy, round.number, _shapes(round.model), nodes)
            weights = now.run(round.weights, update)
            self._require_planned(now.proximal)
            saved = attributes.save()
        except RefusedError as error:
            raise RefusedError(f"{self.kind.__name__}, round {round.number}: {error}") from error
        state.clear()
        state.update(saved)
        self._last = state[INDEX], attributes
        if weights is None:
            _log.warning("%s left the weights as they were", self.kind.__name__)
            return np.zeros_like(round.weights)
        return np.asarray(weights - round.weights)

    def _resume(self, state: Mapping[str, Array]) -> Attributes:
        last, self._last = self._last, None
        if last and last[0] is state.get(INDEX):
            return last[1]
        with running_flower():
            attributes = Attributes(accepting_sealed(self.kind)(**self.arguments))
            if state:
                attributes.restore(state)
        return attributes

    def _tried(self) -> Self:
        """With the proximal term that the class asks for. Raises `RefusedError` as a run would."""
        attributes, rng = self._resume({}), np.random.default_rng(0)
        strategy, adapter = attributes.strategy, self
        for value in vars(strategy).values():
            if isinstance(value, flower.Strategy):
                _require_supported(type(value))
        nodes = range(1, 1 + max(_TRIAL_ROBOTS, fewest_robots(strategy)))
        weights = rng.standard_normal(_TRIAL_MODEL.parameters, np.float32)
        for number in range(1, 1 + _TRIAL_ROUNDS):
            updates = 0.01 * rng.standard_normal((len(nodes), len(weights)), np.float32)
            now = FlowerRound(strategy, number, _shapes(_TRIAL_MODEL), nodes)
            result = now.run(weights, updates if self.needs_single_updates else updates[0])
            weights = weights if result is None else result.astype(np.float32)
            if number == 1:
                adapter = self.model_copy(update={"proximal": now.proximal})
            adapter._require_planned(now.proximal)
            attributes.save()
        return adapter

    def _require_planned(self, proximal: float) -> None:
        if proximal != self.proximal:
            raise RefusedError("it changes proximal-mu, which is fixed when a run begins")


def _require_supported(kind: type[flower.Strategy]) -> None:
    for bases, reason in _UNSUPPORTED.items():
        if issubclass(kind, bases):
            raise RefusedError(reason)
    if kind.start is not flower.Strategy.start:
        raise RefusedError(
            "it overrides start, but Covey runs the rounds itself; "
            "move that work into configure_train or aggregate_train"
        )


def _shapes(model: ModelSpec) -> Shapes:
    if not isinstance(model, Architecture):
        parameters = model_for(model).module.named_parameters()
        return {name: tuple(tensor.shape) for name, tensor in parameters if tensor.requires_grad}
    shapes: dict[str, tuple[int, ...]] = {}
    for index, (inputs, outputs) in enumerate(model.layer_sizes):
        shapes |= {f"weight_{index}": (outputs, inputs), f"bias_{index}": (outputs,)}
    return shapes


def _node_id(robot: str) -> int:
    """The same in every round, for a class that remembers robots."""
    return int(sha256(robot.encode())[:15], 16)
