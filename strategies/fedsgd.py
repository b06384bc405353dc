"""One gradient a round, with steps that shrink as the noise grows."""

import math
from typing import Literal

from pydantic import Field, PositiveFloat

from covey.core.values import Array
from covey.strategies.base import Round, Strategy, momentum
from covey.strategies.preconditioner import USUAL_DRIFT

_LONGEST_PATH = 8.0  # the sum of a run's step sizes, where noise is no concern


class FedSgd(Strategy):
    """Without a `learning_rate`, the noise of the whole run moves each weight by about `drift`.

    A graph whose actions cannot bear the usual drift takes only a share of those steps, with or
    without noise.
    """

    local_steps: Literal[1] = 1
    learning_rate: PositiveFloat | None = None
    momentum: float = Field(default=0.3, ge=0, lt=1)
    drift: PositiveFloat = USUAL_DRIFT

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        rate = self.learning_rate
        if rate is None:
            path = self.drift * math.sqrt(round.planned) / round.noise if round.noise else math.inf
            path = min(path, _LONGEST_PATH) * round.drift_share
            rate = (1 - self.momentum) * path / round.planned
        return rate * momentum(update, state, self.momentum)
