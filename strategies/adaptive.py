"""Adaptive server steps: algorithm 2 of Reddi et al. 2021, which has no bias correction."""

import numpy as np
from pydantic import Field, PositiveFloat

from covey.core.values import Array
from covey.strategies.base import Round, Strategy, momentum


class FedAdam(Strategy):
    learning_rate: PositiveFloat = 0.003
    beta_1: float = Field(default=0.9, ge=0, lt=1)
    beta_2: float = Field(default=0.99, ge=0, lt=1)
    tau: PositiveFloat = 1e-6

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        mean = momentum((1 - self.beta_1) * update, state, self.beta_1)
        variance = state.get("variance", np.full_like(update, self.tau**2))
        state["variance"] = variance - (1 - self.beta_2) * self._excess(variance, update**2)
        return np.asarray(self.learning_rate * mean / (np.sqrt(state["variance"]) + self.tau))

    def _excess(self, variance: Array, square: Array) -> Array:
        return np.asarray(variance - square)


class FedYogi(FedAdam):
    def _excess(self, variance: Array, square: Array) -> Array:
        return np.asarray(square * np.sign(variance - square))
