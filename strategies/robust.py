"""Flower's robust rules. They see each robot's update, so they need local noise or none."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar
from unittest.mock import patch

from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from pydantic import Field, NonNegativeInt

from covey.core.errors import RefusedError
from covey.core.values import Array
from covey.strategies.averaging import FedAvg


class _FlowerRule(FedAvg):
    single_updates: ClassVar[bool] = True

    @abstractmethod
    def _rule(self) -> flower.Strategy: ...

    def combine(self, updates: Sequence[Array]) -> Array:
        with patch.object(logging.getLogger("flwr"), "disabled", True):  # it narrates each round
            arrays, _ = self._rule().aggregate_train(1, as_replies(updates))
        assert arrays is not None
        return arrays.to_numpy_ndarrays()[0]


class Median(_FlowerRule):
    def _rule(self) -> flower.Strategy:
        return flower.FedMedian()


class TrimmedMean(_FlowerRule):
    trim: float = Field(default=0.2, ge=0, lt=0.5)  # the share cut from each end

    def _rule(self) -> flower.Strategy:
        return flower.FedTrimmedAvg(beta=self.trim)


class Krum(_FlowerRule):
    faulty: NonNegativeInt = 1  # robots to allow for
    keep: int = Field(default=1, ge=1)  # updates to average

    def combine(self, updates: Sequence[Array]) -> Array:
        if len(updates) < (fewest := max(2 * self.faulty + 3, self.keep)):  # Blanchard et al. 2017
            raise RefusedError(
                f"with these options krum needs {fewest} updates, not {len(updates)}"
            )
        return super().combine(updates)

    def _rule(self) -> flower.Strategy:
        return flower.MultiKrum(num_malicious_nodes=self.faulty, num_nodes_to_select=self.keep)


def as_replies(updates: Sequence[Array]) -> list[Message]:
    """Updates as Flower's strategies expect them, with equal weights."""
    return [
        Message(  # type: ignore[call-overload]
            content=RecordDict(
                {"arrays": ArrayRecord([update]), "metrics": MetricRecord({"num-examples": 1})}
            ),
            metadata=Metadata(0, "", node, 0, "", "", 0.0, 0.0, "train"),
        )
        for node, update in enumerate(updates)
    ]
