"""Run a policy's ONNX file. The control loop imports this, so it needs neither torch nor Flower."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from covey.core.errors import InputError
from covey.core.inference.actor import NO_PICTURES, Actor, chunk_length
from covey.core.inference.network import BoundNetwork, GraphRunError, Network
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
_OPERATOR = "operator"  # as in `episode`, which the control loop does not import
_BATCH = 1024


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
    def sample_output(self) -> Array:
        """One robot's action tensor, in the graph's own shape and type."""
        return self._network.tensors[self.signature.action]

    @property
    def has_memory(self) -> bool:
        """Whether the graph's output depends on the episode so far."""
        return bool(self.signature.state) or EPISODE_STEP in self.signature.reads

    def actor(self, robots: int = 1) -> Actor:
        """The policy at the start of an episode, for this many robots side by side."""
        is_limited = isinstance(self.header.architecture, MlpSpec)  # by its own graph
        limit = None if is_limited else self.header.contract.action_limit
        return Actor(self._network, robots, limit)

    def play(self, channels: Mapping[str, Array]) -> Array:
        """The actions [steps, actuators] that `Controller` would give through a recorded episode.

        They are NaN where the observation is not finite. Raises `InputError` if the episode lacks
        one of the policy's cameras.
        """
        observations = channels[WHOLE_OBSERVATION]
        if missing := [camera.name for camera in self.cameras if camera.name not in channels]:
            raise InputError(f"the episode has no pictures from the camera {missing[0]}")
        usable = np.asarray(np.isfinite(observations).all(axis=1))
        actuators = len(self.header.contract.actuators)
        actions = np.full((len(observations), actuators), np.nan, np.float32)
        if self.signature.batched and not (self.has_memory or self.cameras or self.chunk > 1):
            for start in range(0, len(steps := np.flatnonzero(usable)), _BATCH):
                rows = steps[start : start + _BATCH]
                actions[rows] = self.actor(len(rows)).act(observations[rows])
            return actions
        taken_over = channels[_OPERATOR][:, 0] != 0 if _OPERATOR in channels else None
        actor, films = self.actor(), [(camera, channels[camera.name]) for camera in self.cameras]
        pictures = NO_PICTURES
        for step in range(len(observations)):
            if step and taken_over is not None and taken_over[step - 1] and not taken_over[step]:
                actor.drop_chunks()
            if usable[step]:
                row = slice(step, step + 1)
                if actor.is_due:  # decoding a picture is slow
                    pictures = {camera.name: camera.pictures(film[row]) for camera, film in films}
                actions[row] = actor.act(observations[row], pictures)
            else:
                actor.skip()
        return actions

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
        network.run(observation, NO_PICTURES)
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
        self._actor, self.cameras = runtime.actor(), [camera.name for camera in runtime.cameras]
        self._observation[:] = manifest.contract.observation_offset
        black = {
            camera.name: np.zeros((1, camera.height, camera.width, 3), np.uint8)
            for camera in runtime.cameras
        }
        self._actor.act(self._batch, black)  # the first run is slow
        self._taken_over = False
        self.reset()

    def reset(self) -> None:
        """Begin an episode."""
        self._actor.reset()

    def skip(self) -> None:
        """Let a step pass without running."""
        self._actor.skip()

    def act(
        self, observation: ArrayLike, pictures: Mapping[str, ArrayLike] | None, taken_over: bool
    ) -> Array | None:
        """None if the observation is not finite.

        Raises `GraphRunError` if the graph fails or its action is not finite, and `InputError` for
        arguments of the wrong shape.
        """
        if (values := np.asarray(observation)).shape != self._observation.shape:
            raise InputError(
                f"an observation has shape {self._observation.shape}, not {values.shape}"
            )
        if self._taken_over and not taken_over:
            self._actor.drop_chunks()
        self._taken_over = taken_over
        self._observation[...] = values
        np.less_equal(self._lesser, self._greater, self._within)
        self.outside = self._within.tobytes() != self._all_within
        if self.outside and 0 in np.isfinite(self._observation).tobytes():
            self.skip()
            return None
        batches = NO_PICTURES if pictures is None else self._batches(pictures)
        action: Array = self._actor.act(self._batch, batches)[0]
        if 0 in np.isfinite(action).tobytes():
            raise GraphRunError(f"release {self.manifest.version} gave no finite action")
        return action

    def _batches(self, pictures: Mapping[str, ArrayLike]) -> dict[str, Array]:
        if not isinstance(pictures, Mapping):
            raise InputError('give pictures by their cameras\' names, as in {"top": rgb}')
        return {name: np.asarray(pictures[name])[None] for name in self.cameras if name in pictures}

    def outside_terms(self) -> list[str]:
        contract, within = self.manifest.contract, self._within.reshape(2, -1)
        names = (term.name for term in contract.observation)
        return [name for name in names if not within[:, contract.columns(name)].all()]
