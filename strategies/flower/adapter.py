"""A Flower strategy class, stock or a user's, as a Covey strategy.

What a class needs is found by trying it on made-up weights when the run file is read. Every real
round is checked in the same way, so a class that changes its behaviour stops the run.
"""

import logging
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt
from pydantic import PrivateAttr, model_serializer

from covey.core.errors import InputError, RefusedError
from covey.core.values import Array, sha256
from covey.privacy.dp.plan import LocalWork, Plan
from covey.strategies.averaging import FedAvg
from covey.strategies.base import Round, Strategy, require_single_updates, shows_single_updates
from covey.strategies.flower import options, trial
from covey.strategies.flower.one_round import FlowerRound, printing_to, running_flower, shapes_of
from covey.strategies.flower.replies import NeedsSingleUpdatesError, accepting_sealed
from covey.strategies.flower.state import INDEX, Attributes

_log = logging.getLogger(__name__)

_COVEY_OPTIONS = "local_steps", "local_learning_rate", "precondition"


class FlowerStrategy(Strategy):
    """Runs one of Flower's strategy classes in Covey's rounds. Make one with `of`."""

    kind: type[flower.Strategy]
    arguments: dict[str, Any]  # of its constructor
    needs: trial.Needs

    real_weights: ClassVar[bool] = True

    # The instance goes on from round to round, as in Flower, while the state is the one it left.
    _last: tuple[Array, Attributes] | None = PrivateAttr(default=None)

    @classmethod
    def of(cls, kind: type[flower.Strategy], given: Mapping[str, Any]) -> Self:
        """Raises `InputError` or `ValidationError` for bad options, or a class that cannot run."""
        # As for Covey's own: adaptive servers take one gradient, and the others several steps.
        defaults = (
            {} if issubclass(kind, FedOpt) else FedAvg().model_dump(include={*_COVEY_OPTIONS})
        )
        covey_options = defaults | {name: given[name] for name in _COVEY_OPTIONS if name in given}
        parameters = options.parameters(kind)
        flower_options = {
            name: given[name] for name in given if name not in covey_options or name in parameters
        }
        try:
            trial.require_supported(kind)
            arguments = options.checked(kind, flower_options)
            needs = trial.find_needs(partial(_instance, kind, arguments))
        except RefusedError as error:
            raise InputError(str(error)) from None
        return cls(kind=kind, arguments=arguments, needs=needs, **covey_options)

    @model_serializer
    def _as_in_a_run_file(self) -> dict[str, Any]:
        return self.arguments | {name: getattr(self, name) for name in _COVEY_OPTIONS}

    @property
    def single_updates(self) -> bool:  # type: ignore[override]
        """A user's class gets them wherever they exist, since it may read them in a later round."""
        return self.needs.single_updates or not options.is_stock(self.kind)

    @property
    def fewest_robots(self) -> int:
        return self.needs.fewest_robots

    @property
    def local(self) -> LocalWork:
        return LocalWork(
            steps=self.local_steps,
            learning_rate=self.local_learning_rate,
            proximal=self.needs.proximal,
        )

    def check_run(self, name: str, plan: Plan, buffer: int) -> None:
        if self.needs.single_updates:
            require_single_updates(name, plan)
        if buffer > 1:
            raise InputError(
                f"{name} is a Flower strategy, which steps after each cohort's sum; "
                "set cohorts.buffer = 1, or use one of Covey's own"
            )
        if options.is_stock(self.kind):
            return
        # A subclass often has a schedule, and does something new in its fifth or tenth round.
        make = partial(_instance, self.kind, self.arguments)
        try:
            trial.dry_run(make, plan.rounds, single_updates=shows_single_updates(plan))
        except NeedsSingleUpdatesError:
            require_single_updates(name, plan)
        except RefusedError as error:
            raise InputError(f"{name}: {error}") from None

    def combine(self, updates: Sequence[Array]) -> Array:
        """Keep them apart, as [robots, parameters]. Flower's class combines them in `step`."""
        return np.stack(updates)

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        assert round.weights is not None and round.model is not None
        nodes = [_node_id(robot) for robot in round.robots]
        try:
            with printing_to(sys.stderr):
                attributes = self._resume(state)
                flower_round = FlowerRound(
                    attributes.strategy, round.number, shapes_of(round.model), nodes
                )
                weights = flower_round.run(round.weights, update)
            self.needs.require_same_proximal(flower_round.proximal)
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
        attributes = _instance(self.kind, self.arguments)
        if state:
            with running_flower():
                attributes.restore(state)
        return attributes


def _instance(kind: type[flower.Strategy], arguments: Mapping[str, Any]) -> Attributes:
    with running_flower():  # a copy, since the class may change a list that it is given
        return Attributes(accepting_sealed(kind)(**deepcopy(arguments)))


def _node_id(robot: str) -> int:
    """The same in every round, for a class that remembers robots."""
    return int(sha256(robot.encode())[:15], 16)
