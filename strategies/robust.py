"""Flower's robust rules. They see each robot's update, so they need local noise or none."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from flwr.serverapp import strategy as flower
from pydantic import Field, NonNegativeInt

from covey.core.errors import RefusedError
from covey.core.values import Array
from covey.strategies.averaging import FedAvg
from covey.strategies.flower.one_round import FlowerRound


class _FlowerRule(FedAvg):
    single_updates: ClassVar[bool] = True

    @abstractmethod
    def _rule(self) -> flower.FedAvg: ...

    def combine(self, updates: Sequence[Array]) -> Array:
        # These rules keep no state, and a shift of all replies shifts their result alike. So they
        # can run on each cohort's updates, which a buffer then averages.
        rule, zero = self._rule(), np.zeros_like(updates[0])
        rule.min_train_nodes = rule.min_available_nodes = 1
        flower_round = FlowerRound(rule, 1, {"update": zero.shape}, range(1, 1 + len(updates)))
        combined = flower_round.run(zero, np.stack(updates))
        assert combined is not None
        return combined


class Median(_FlowerRule):
    def _rule(self) -> flower.FedAvg:
        return flower.FedMedian()


class TrimmedMean(_FlowerRule):
    trim: float = Field(default=0.2, ge=0, lt=0.5)  # the share cut from each end

    def _rule(self) -> flower.FedAvg:
        return flower.FedTrimmedAvg(beta=self.trim)


class Krum(_FlowerRule):
    faulty: NonNegativeInt = 1  # robots to allow for
    keep: int = Field(default=1, ge=1)  # updates to average

    @property
    def fewest_robots(self) -> int:
        return max(2 * self.faulty + 3, self.keep)  # Blanchard et al. 2017

    def combine(self, updates: Sequence[Array]) -> Array:
        if len(updates) < (fewest := self.fewest_robots):
            raise RefusedError(
                f"with these options krum needs {fewest} updates, not {len(updates)}"
            )
        return super().combine(updates)

    def _rule(self) -> flower.FedAvg:
        return flower.MultiKrum(num_malicious_nodes=self.faulty, num_nodes_to_select=self.keep)
