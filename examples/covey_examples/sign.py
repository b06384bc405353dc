"""A strategy: move each weight by a fixed amount, unless noise alone could explain its update.

[strategy]
name = "sign"
learning_rate = 0.01
"""

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from covey.core.values import Array
from covey.strategies.base import Round, Strategy


class Sign(Strategy):
    # Fields are the strategy's options, beside those that every strategy has.
    learning_rate: PositiveFloat = 0.01
    memory: float = Field(default=0.5, ge=0, lt=1)
    dead_zone: NonNegativeFloat = 1.0  # in standard deviations of the noise

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        # The update is already noised, so nothing done here costs privacy.
        state["mean"] = self.memory * state.get("mean", update) + (1 - self.memory) * update
        noise = round.noise * np.sqrt((1 - self.memory) / (1 + self.memory))
        clear = np.abs(state["mean"]) > self.dead_zone * noise
        return np.asarray(self.learning_rate * np.sign(state["mean"]) * clear)
