"""Strategies in which robots take several steps, and the server follows their mean."""

from pydantic import Field, NonNegativeFloat, PositiveFloat

from covey.core.values import Array
from covey.privacy.dp.plan import LocalWork
from covey.strategies.base import Round, Strategy, momentum


class FedAvg(Strategy):
    """McMahan et al. 2017, with equal weights: a count of examples would be private."""

    local_steps: int = Field(default=5, ge=1, le=1000)
    local_learning_rate: PositiveFloat = 0.05
    learning_rate: PositiveFloat = 1.0

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        return self.learning_rate * update


class FedAvgM(FedAvg):
    """Hsu, Qi and Brown 2019."""

    momentum: float = Field(default=0.5, ge=0, lt=1)

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        return self.learning_rate * momentum(update, state, self.momentum)


class FedProx(FedAvg):
    """Li et al. 2020: each robot's loss gains `proximal` / 2 times its squared drift."""

    proximal: NonNegativeFloat = 1.0

    @property
    def local(self) -> LocalWork:
        return LocalWork(
            steps=self.local_steps, learning_rate=self.local_learning_rate, proximal=self.proximal
        )
