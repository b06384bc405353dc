"""Virtual robots: the real client in a scratch folder, and some of them faulty."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from covey.client.robot import Robot
from covey.client.settings import RobotSettings
from covey.client.settings.floor import Floor
from covey.client.training.app import client_app
from covey.core.episode import ACTION, Episode
from covey.core.errors import InputError
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Enrolment
from covey.core.protocol.identity import certify
from covey.core.system.clock import SystemClock
from covey.core.values import Array
from covey.lab import seeds
from covey.privacy.dp.messages import Contribution, Declined, TrainingRequest
from covey.privacy.dp.plan import Guarantee
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.messages import MaskedVector


@dataclass(frozen=True, kw_only=True)
class VirtualRobotSpec:
    """All that it takes to make one virtual robot, in this process or another."""

    name: str
    node: int
    episodes: Sequence[Episode]
    floor: Floor
    fleet_secret: bytes
    seed: int | None
    fault: str | None = None


class _KnownNoise(Keystream):
    """What is left of a colluder's noise, once the server has subtracted it."""

    def normal(self, count: int) -> Array:
        return np.zeros(count)


def floor_at(guarantee: Guarantee | None) -> Floor:
    """A floor that allows one run with this guarantee, and no more."""
    if guarantee is None:
        return Floor(modes=("none",))
    return Floor(
        **guarantee.model_dump(exclude={"mode"}), modes=(guarantee.mode,), smallest_cohort=1
    )


def create_robots(specs: Iterable[VirtualRobotSpec], folder: Path) -> ClientApp:
    robots = {spec.node: (_create(spec, folder / spec.name), spec.fault) for spec in specs}

    def answer(context: Context, content: RecordDict) -> RecordDict:
        robot, fault = robots[context.node_id]
        if fault == "leaves" and content["covey"]["kind"] == TrainingRequest.wire_name:
            return wire.encode(Declined())
        reply = robot.answer(content)
        return _garbled(reply) if fault == "garbage" else reply

    return client_app(answer)


def _create(spec: VirtualRobotSpec, path: Path) -> Robot:
    settings = RobotSettings(name=spec.name, hardware="virtual", floor=spec.floor)
    noise = _KnownNoise() if spec.fault == "colludes" else seeds.noise(spec.seed, spec.name)
    robot = Robot.create(path, settings, SystemClock(), noise)
    key = Ed25519PrivateKey.from_private_bytes(spec.fleet_secret)
    certificate = certify(robot.directory.identity, key)
    public = key.public_key().public_bytes_raw()
    robot.directory.pin(
        Enrolment(certificate=certificate, fleet_key=public, ledger_key=public, release_root=b"")
    )
    robot.directory.update_state(consent={Purpose.RECORD, Purpose.TRAIN, Purpose.MONITORING})
    episodes = spec.episodes
    if factor := {"nan": np.nan, "reversed": -1.0}.get(spec.fault or ""):
        episodes = [
            Episode(episode.header, {**episode.channels, ACTION: factor * episode.channels[ACTION]})
            for episode in episodes
        ]
    robot.episodes.record(*episodes)
    return robot


def _garbled(content: RecordDict) -> RecordDict:
    """A vector with its bits scrambled, as by a bad memory chip."""
    try:
        reply = wire.decode(content, (MaskedVector, Contribution))
    except InputError:
        return content
    ((field, values),) = reply
    scrambled = (values.view(np.uint32) * np.uint32(2_654_435_761)).view(values.dtype)
    return wire.encode(reply.model_copy(update={field: scrambled}))
