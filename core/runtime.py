"""Run a policy's ONNX file. The control loop imports this, so it needs neither torch nor Flower."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from covey.core.errors import InputError
from covey.core.inference.actor import NO_PICTURES, Actor, chunk_length
from covey.core.inference.network import BoundNetwork, Network
from covey.core.inference.session import open_session
from covey.core.policy.contract import Camera, PolicyContract
from covey.core.policy.manifest import Manifest
from covey.core.policy.signature import EPISODE_STEP, WHOLE_OBSERVATION, GraphInput, Signature
from covey.core.policy.spec import FactorySpec, MlpSpec
from covey.core.system.files import parse
from covey.core.values import Array, Value, optional, sha256

INPUT = "observation"
OUTPUT = "action"
METADATA_KEY = "covey"


class PolicyHeader(Value):
    """What Covey adds to an ONNX file's metadata. Without an architecture, the graph is a user's.

    Without a signature, the graph turns a batch of raw observations `INPUT` into `OUTPUT`.
    """

    format: Literal[1, 2] = 1  # 2 has a signature
    contract: PolicyContract
    architecture: MlpSpec | FactorySpec | None = optional(None)
    signature: Signature | None = optional(None)


class PolicyRuntime:
    """Runs a policy's ONNX file, without torch. Threads may share it.

    `header.contract` describes its inputs and outputs, and `sha256` is the file's hash. Raises
    `InputError` if `onnx` is not a valid ONNX file, or has no policy contract.

        actor = PolicyRuntime(Path("policy.onnx").read_bytes()).actor(robots=len(observations))
        actions = actor.act(observations)
    """

    def __init__(self, onnx: bytes) -> None:
        self._session = open_session(onnx)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise InputError(
                "the ONNX file has no policy contract; convert it with `covey policy import`"
            )
        self.header = parse(PolicyHeader, metadata[METADATA_KEY], "the ONNX file's metadata")
        self.signature = self.header.signature or self._own_signature()
        self.sha256 = sha256(onnx)

    @property
    def cameras(self) -> list[Camera]:
        """Those of the contract that this policy looks through."""
        cameras = self.header.contract.cameras
        return [camera for camera in cameras if camera.name in self.signature.reads]

    @property
    def chunk(self) -> int:
        """The actions in one output. Raises `InputError` if the graph does not fit its contract."""
        return chunk_length(self._network)

    @property
    def has_memory(self) -> bool:
        """Whether the graph's output depends on the episode so far."""
        return bool(self.signature.state) or EPISODE_STEP in self.signature.reads

    def actor(self, robots: int = 1) -> Actor:
        """The policy at the start of an episode, for this many robots side by side."""
        return Actor(self._network, robots)

    def play(self, channels: Mapping[str, Array]) -> Array:
        """The actions [steps, actuators] that it would give through one recorded episode."""
        observations = channels[WHOLE_OBSERVATION]
        if not len(observations):
            return np.zeros((0, len(self.header.contract.actuators)), np.float32)
        if not (self.has_memory or self.cameras or self.chunk > 1):
            return self.actor(len(observations)).act(observations)
        if missing := [camera.name for camera in self.cameras if camera.name not in channels]:
            raise InputError(f"the episode has no pictures from the camera {missing[0]}")
        actor, actions = self.actor(), []
        films = [(camera, channels[camera.name]) for camera in self.cameras]
        for step in range(len(observations)):
            row = slice(step, step + 1)
            pictures = {camera.name: camera.pictures(rows[row]) for camera, rows in films}
            actions.append(actor.act(observations[row], pictures))
        return np.concatenate(actions)

    def __call__(self, observation: Array) -> Array:
        """The graph's outputs [batch, outputs] for unrelated raw observations [batch, inputs].

        Raises `InputError` for a policy with memory or cameras, which needs an `actor`.
        """
        observation = np.asarray(observation, dtype=np.float32)
        if not self.header.signature:
            outputs: Array = self._session.run([OUTPUT], {INPUT: observation})[0]
            return outputs
        if self.has_memory or self.cameras:
            raise InputError("this policy has memory or cameras; run it with `actor`")
        network = BoundNetwork(self._network, len(observation))
        network.run(observation, NO_PICTURES, np.zeros(len(observation)))
        outputs, contract = network.output.astype(np.float32), self.header.contract
        if (limit := contract.action_limit) and not contract.choices:
            outputs.clip(-limit, limit, out=outputs, where=np.isfinite(outputs))
        return outputs

    @cached_property
    def _network(self) -> Network:
        return Network.tried(self._session, self.header.contract, self.signature)

    def _own_signature(self) -> Signature:
        shapes = [tensor.shape for tensor in self._session.get_inputs() if tensor.name == INPUT]
        width = shapes[0][-1] if shapes and shapes[0] else None
        if not isinstance(width, int) or width < 1:
            width = self.header.contract.observation_size
        inputs = (GraphInput(name=INPUT, shape=(1, width)),)
        return Signature(inputs=inputs, action=OUTPUT, scaled=False, batched=True)


class RealtimePolicy:
    """One robot's policy, with the certified range checked at each step. For one thread.

    Every NumPy call costs a tenth of a small network, so the observation lies in the middle of one
    array, [least, observation, greatest]. One comparison then checks all of it.
    """

    def __init__(self, manifest: Manifest, onnx: bytes) -> None:
        self.manifest, self.outside = manifest, False
        cells = np.zeros((3, manifest.contract.observation_size), np.float32)
        cells[0], cells[2] = np.finfo(np.float32).min, np.finfo(np.float32).max
        if certified := manifest.certified:
            cells[0], cells[2] = certified.low, certified.high
        self._observation, self._batch = cells[1], cells[1:2]
        self._lesser, self._greater = cells[:2].reshape(-1), cells[1:].reshape(-1)
        self._within = np.ones(self._lesser.shape, bool)
        self._all_within = self._within.tobytes()
        runtime = PolicyRuntime(onnx)
        self._actor = runtime.actor()
        self._observation[:] = manifest.contract.observation_offset
        black = {
            camera.name: np.zeros((1, camera.height, camera.width, 3), np.uint8)
            for camera in runtime.cameras
        }
        self._actor.act(self._batch, black)  # the first run is slow
        self.reset()

    def reset(self) -> None:
        """Begin an episode."""
        self._actor.reset()

    def __call__(
        self, observation: ArrayLike, pictures: Mapping[str, ArrayLike] | None = None
    ) -> Array | None:
        """None if the observation or the action is not finite. The first leaves the state as is."""
        if (values := np.asarray(observation)).shape != self._observation.shape:
            raise InputError(
                f"an observation has shape {self._observation.shape}, not {values.shape}"
            )
        self._observation[:] = values
        np.less_equal(self._lesser, self._greater, self._within)
        self.outside = self._within.tobytes() != self._all_within
        if self.outside and not np.isfinite(self._observation).all():
            return None
        batches = NO_PICTURES
        if pictures:
            batches = {name: np.asarray(picture)[None] for name, picture in pictures.items()}
        action: Array = self._actor.act(self._batch, batches)[0]
        return None if 0 in np.isfinite(action).tobytes() else action

    def outside_terms(self) -> list[str]:
        contract, within = self.manifest.contract, self._within.reshape(2, -1)
        names = (term.name for term in contract.observation)
        return [name for name in names if not within[:, contract.columns(name)].all()]
