"""The messages of a session, in which robots answer a run's sums. The secure sum adds its own."""

import hashlib
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from covey.core.policy.spec import ModelSpec
from covey.core.protocol.consent import Purpose
from covey.core.system.plugins import Choice
from covey.core.values import Array, Bytes32, Digest, Name, Value, WireMessage, optional
from covey.privacy.dp.plan import Plan

MAX_FILE_BYTES = 2**28  # of one policy that a robot is sent
MAX_OFFERED_BYTES = 2**29  # of all that it is sent for one job
MAX_OFFERED_FILES = 8
_Rank = Annotated[int, Field(ge=0, le=2**16)]
DeclineReason: TypeAlias = Literal[
    "below its floor",
    "budget lost",
    "the policy's package is not installed",
    "it cannot build the policy",
    "it takes only signed policies",
    "refused",
    "failed",
]


class ReadinessProbe(WireMessage, wire_name="RollCall"):
    """Asks a robot to say when it is ready for a job with this purpose."""

    purpose: Purpose = Purpose.TRAIN


class Ready(WireMessage, wire_name="Ready"):
    """The answer to a `ReadinessProbe`."""


class SessionInvitation(WireMessage, wire_name="Invitation"):
    """Asks a robot to join a session that follows this plan."""

    session: Bytes32  # random
    plan: Plan
    first: NonNegativeInt = 0  # the sums before it were asked in earlier sessions of the run
    preconditioner: Array = Field(default_factory=lambda: np.zeros(0, dtype=np.float32))
    ranks: tuple[tuple[_Rank, _Rank], ...] = ()  # of the preconditioner, for each block
    compact: tuple[NonNegativeInt, ...] = optional(())  # the positions of its compact factors


class Accepted(WireMessage, wire_name="Accepted"):
    """The answer to an invitation where there is no secure sum, and so no keys."""


class Declined(WireMessage, wire_name="Declined"):
    """The reason is given only with the owner's consent to monitoring."""

    reason: DeclineReason | None = None


class PolicyOffer(WireMessage, wire_name="PolicyOffer"):
    """Names what the next sums will run: a model to train, and ONNX files by their hashes.

    It costs no privacy, so a robot that cannot build them declines before it is charged.
    """

    session: Bytes32
    model: ModelSpec | None = None
    files: tuple[Digest, ...] = Field(default=(), max_length=MAX_OFFERED_FILES)


class OfferedPolicyFile(WireMessage, wire_name="OfferedPolicyFile"):
    """One of the offered files, for a robot that lacks it."""

    session: Bytes32
    data: Array  # uint8 [bytes]


class MissingFiles(WireMessage, wire_name="MissingFiles"):
    """The answer to an offer, and to each file. With none missing, the robot has built them all."""

    files: tuple[Digest, ...] = Field(default=(), max_length=MAX_OFFERED_FILES)


class SumRequest(WireMessage, wire_name="SumRequest"):
    """Asks for one contribution. Each index is answered once."""

    session: Bytes32
    index: NonNegativeInt
    dealers: tuple[Name, ...] = ()  # the robots in the secure sum


class TrainingRequest(SumRequest, wire_name="Learn"):
    """Asks for a round of training."""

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


class JobRequest(SumRequest, wire_name="JobRequest"):
    """Asks for the answer to one query of an installed job."""

    job: Choice
    query: dict[str, Any]
    held_out: bool = False  # it reads the held-out episodes, in place of the others


class Contribution(WireMessage, wire_name="Contribution"):
    """A robot's vector, where the server may see it."""

    values: Array  # float32 [size]


def fingerprint(message: Value) -> bytes:
    """A hash of all that a message says."""
    arrays = {name: field for name, field in message if isinstance(field, np.ndarray)}
    digest = hashlib.sha256(message.model_dump_json(exclude=set(arrays)).encode())
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
