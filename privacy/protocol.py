"""The messages of a training session. The secure sum adds its own."""

import hashlib
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from covey.core.policy import ModelSpec
from covey.core.values import Array, Bytes32, Name, Value
from covey.privacy.plan import Plan


class RollCall(Value):
    """Asks a robot to say when it is ready to train."""


class Ready(Value):
    pass


class Invitation(Value):
    session: Bytes32  # random
    plan: Plan
    first: NonNegativeInt = 0  # the sums before it were asked in earlier sessions of the run
    preconditioner: Array = Field(default_factory=lambda: np.zeros(0, dtype=np.float32))


class Accepted(Value):
    """The answer to an invitation where there is no secure sum, and so no keys."""


class Declined(Value):
    """The reason is given only with the owner's consent to monitoring."""

    reason: Literal["below its floor", "budget lost", "refused", "failed"] | None = None


class Query(Value):
    """Asks for one contribution. Each index is answered once."""

    session: Bytes32
    index: NonNegativeInt
    dealers: tuple[Name, ...] = ()  # the robots in the secure sum


class Learn(Query):
    model: ModelSpec
    weights: Array  # float32 [parameters]
    train: bool  # or only score
    clip_norm: PositiveFloat
    score_cap: PositiveFloat

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        if self.weights.shape != (self.model.parameters,):
            raise ValueError("the weights do not fit the model")
        return self


class Survey(Query):
    statistic: Literal["magnitudes", "mean", "spread"]
    centre: tuple[float, ...] = Field(min_length=1)  # one value for each input
    radius: PositiveFloat


class Contribution(Value):
    """A robot's vector, where the server may see it."""

    values: Array  # float32 [size]


def fingerprint(message: Value) -> bytes:
    """A hash of all that a message says."""
    arrays = {name: each for name, each in message if isinstance(each, np.ndarray)}
    digest = hashlib.sha256(message.model_dump_json(exclude=set(arrays)).encode())
    for each in arrays.values():
        digest.update(np.ascontiguousarray(each).data)
    return digest.digest()
