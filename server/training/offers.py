"""Get a job's policies to the robots of a session, before any of them is asked for a sum."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from covey.core.errors import InputError
from covey.core.policy.spec import GraphSpec, MlpSpec, ModelSpec
from covey.privacy.dp.messages import (
    MAX_FILE_BYTES,
    MAX_OFFERED_BYTES,
    MissingFiles,
    OfferedPolicyFile,
    PolicyOffer,
)
from covey.server.training.exchange import Broadcast, Steps, ask_with_retries

_NO_REASON = "declined the policy; a robot says why only with consent to monitoring"


@dataclass(frozen=True, kw_only=True)
class NeededPolicies:
    """What a robot must build for a job: a model to train, and ONNX files by their hashes."""

    model: ModelSpec | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def to_train(cls, model: ModelSpec) -> Self | None:
        """None for a perceptron, which each request describes in full."""
        if isinstance(model, GraphSpec):
            return cls(model=model, files={model.policy_sha256: model.file})
        return None if isinstance(model, MlpSpec) else cls(model=model)


def require_sendable(files: Collection[bytes]) -> None:
    """Raise `InputError` if robots would refuse files of these sizes."""
    sizes = [len(file) for file in files]
    if max(sizes) > MAX_FILE_BYTES or sum(sizes) > MAX_OFFERED_BYTES:
        raise InputError(
            f"the policies take {sum(sizes) >> 20} MiB, and a robot is sent {MAX_FILE_BYTES >> 20} "
            f"MiB for one and {MAX_OFFERED_BYTES >> 20} MiB for all; use fewer or smaller ones"
        )


def offer(
    needed: NeededPolicies, session: bytes, robots: Sequence[str], quorum: int
) -> Steps[tuple[set[str], dict[str, str]]]:
    """Give the robots that have built the policies, and the reason of each that declined.

    A file goes only to those that say that they lack it. The others wait for `quorum` robots.
    """
    missing: dict[str, tuple[str, ...]] = {}
    refusals: dict[str, str] = {}

    def take(robot: str, reply: MissingFiles) -> None:
        missing[robot] = reply.files

    def drop_unanswered(exchange: Broadcast) -> None:
        for robot, fault in exchange.faults.items():
            missing.pop(robot, None)
            if robot in exchange.declined:
                refusals[robot] = _NO_REASON if fault == "declined" else fault

    named = PolicyOffer(session=session, model=needed.model, files=tuple(needed.files))
    exchange = Broadcast(dict.fromkeys(robots, named), MissingFiles, quorum, take)
    yield from ask_with_retries(exchange)
    drop_unanswered(exchange)
    for digest, file in needed.files.items():
        if lacking := [robot for robot, files in missing.items() if digest in files]:
            message = OfferedPolicyFile(session=session, data=np.frombuffer(file, np.uint8))
            wanted = quorum - (len(missing) - len(lacking))
            exchange = Broadcast(dict.fromkeys(lacking, message), MissingFiles, wanted, take)
            yield exchange
            drop_unanswered(exchange)
    return {robot for robot, files in missing.items() if not files}, refusals
