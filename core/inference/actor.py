"""Turn a network's outputs into one action a step. Everything that runs a policy goes through here.

The simulator, validation, shadow running, the self-test and `Controller` all use an `Actor`, so a
policy behaves in each of them as it will on the robot.
"""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from covey.core.errors import InputError
from covey.core.inference.network import BoundNetwork, Network
from covey.core.policy.signature import EPISODE_STEP
from covey.core.values import Array

MAX_CHUNK = 1000
NO_PICTURES: Mapping[str, Array] = MappingProxyType({})


def chunk_length(network: Network) -> int:
    """How many actions one run gives. Raises `InputError` if its output holds no whole action."""
    contract, signature = network.contract, network.signature
    output, actuators = network.tensors[signature.action], len(contract.actuators)
    if contract.choices:
        is_index = output.size == 1 and output.dtype.kind in "iu"
        if not is_index and output.size != len(contract.choices):
            raise InputError(
                f"it gives {output.size} values, and the contract has {len(contract.choices)} "
                "choices; use a policy for this robot, or correct the choices"
            )
        return 1
    steps, rest = divmod(output.size, actuators)
    has_other_rows = sum(size > 1 for size in output.shape) > 1 and output.shape[-1] != actuators
    if rest or not steps or has_other_rows:
        raise InputError(
            f"it gives {' by '.join(map(str, output.squeeze().shape)) or 1} values, and the "
            f"contract has {actuators} actuators; use a policy for this robot, or correct them"
        )
    if steps > MAX_CHUNK:
        raise InputError(f"it gives chunks of {steps:,} actions; the limit is {MAX_CHUNK:,}")
    if (signature.execute or 0) > steps:
        raise InputError(f"it gives {steps} actions at a time, so cannot execute more of them")
    return steps


class Actor:
    """Runs a policy for some robots, and remembers the recurrent state and the chunk of each.

    `PolicyRuntime.actor` makes one, with every robot at an episode's start. Use it from one thread.

        actor = PolicyRuntime(onnx).actor(robots=8)
        actions = actor.act(observations)
        actor.reset(np.flatnonzero(finished))
    """

    def __init__(self, network: Network, robots: int, limit: float | None) -> None:
        contract, signature = network.contract, network.signature
        self._network, chunk = BoundNetwork(network, robots), chunk_length(network)
        self.steps_between_runs = signature.steps_between_runs or chunk
        self._shape, actuators = (robots, contract.observation_size), len(contract.actuators)
        self._limit = np.full((robots, actuators), limit, np.float32) if limit else None
        self._cameras = [camera for camera in contract.cameras if camera.name in signature.reads]
        self._choices = np.array([choice.action for choice in contract.choices], np.float32)
        self._counts_steps = EPISODE_STEP in signature.reads
        self._first_action = self._network.output[:, :actuators]
        self._chunks = np.zeros((robots, chunk, actuators), np.float32)
        self._positions = np.zeros(robots, dtype=int)  # in each robot's chunk
        self._ensemble = None
        if signature.ensemble is not None:
            self._ensemble = _Ensemble(signature.ensemble, self._chunks.shape)

    @property
    def output(self) -> Array:
        """The graph's last output [robots, values]. The next run overwrites it."""
        return self._network.output

    def reset(self, robots: Array | slice = slice(None)) -> None:
        """Begin an episode for these robots, given as numbers or a mask. By default, for all."""
        self._network.reset(robots)
        self.drop_chunks(robots)

    def drop_chunks(self, robots: Array | slice = slice(None)) -> None:
        """Forget the actions that were planned ahead, as after a takeover. The state stays."""
        self._positions[robots] = 0
        if self._ensemble:
            self._ensemble.reset(robots)

    def skip(self) -> None:
        """Let a step pass that has no usable observation. The state stays, and chunks go."""
        self._network.steps += 1
        self.drop_chunks()

    @property
    def is_due(self) -> bool:
        """Whether the next `act` runs the graph. If not, it looks at no picture."""
        return self.steps_between_runs == 1 or not self._positions.all()

    def act(self, observation: Array, pictures: Mapping[str, Array] = NO_PICTURES) -> Array:
        """The next actions [robots, actuators], for raw observations [robots, observation].

        `pictures` holds uint8 [robots, height, width, 3] for each camera that the policy reads.
        """
        if observation.shape != self._shape:
            raise InputError(f"the observations have shape {observation.shape}, not {self._shape}")
        if self._cameras:
            self._require_pictures(pictures)
        if self.steps_between_runs > 1:
            action = self._from_chunks(observation, pictures)
        else:
            self._network.run(observation, pictures)
            if len(self._choices):
                action = self._chosen(self.output)
            elif self._ensemble:
                action = self._ensemble.add(self.output.reshape(self._chunks.shape))
            else:
                action = self._first_action.astype(np.float32)
        if self._counts_steps:
            self._network.steps += 1
        # The test costs a third of the clipping, which must leave an infinite action infinite.
        if (limit := self._limit) is not None and 1 in (np.abs(action) > limit).tobytes():
            action.clip(-limit, limit, out=action, where=np.isfinite(action))
        return action

    def _from_chunks(self, observation: Array, pictures: Mapping[str, Array]) -> Array:
        positions = self._positions
        if len(due := np.flatnonzero(positions == 0)):
            self._network.run(observation, pictures, due)
            self._chunks[due] = self.output.reshape(self._chunks.shape)[due]
        self._positions = (positions + 1) % self.steps_between_runs
        return np.asarray(self._chunks[np.arange(len(positions)), positions])

    def _chosen(self, output: Array) -> Array:
        """NaN where the scores are no numbers, or the index names no choice."""
        if output.shape[1] == 1:
            index = output[:, 0]
            valid = (index >= 0) & (index < len(self._choices))
        else:
            index, valid = output.argmax(axis=1), np.isfinite(output.max(axis=1))
        return np.where(valid[:, None], self._choices[index * valid], np.float32(np.nan))

    def _require_pictures(self, pictures: Mapping[str, Array]) -> None:
        for camera in self._cameras:
            shape = self._shape[0], camera.height, camera.width, 3
            if (given := pictures.get(camera.name)) is None:
                raise InputError(f"the policy needs a picture from the camera {camera.name}")
            if given.shape != shape or given.dtype != np.uint8:
                raise InputError(
                    f"a picture from {camera.name} is uint8 {shape[1:]} in RGB, "
                    f"not {given.dtype} {given.shape[1:]}"
                )


class _Ensemble:
    """Temporal ensembling (Zhao et al. 2023): the mean of all the chunks' actions for this step.

    The i-th oldest of them has the weight exp(-coefficient * i).
    """

    def __init__(self, coefficient: float, shape: tuple[int, ...]) -> None:
        self._coefficient, self._means = coefficient, np.zeros(shape)
        self._shares = np.zeros((*shape[:2], 1))  # the weights so far, over that of the next chunk

    def reset(self, robots: Array | slice) -> None:
        self._means[robots] = self._shares[robots] = 0

    def add(self, chunks: Array) -> Array:
        self._means += (chunks - self._means) / (self._shares + 1)
        with np.errstate(over="ignore"):  # an infinite share just ignores later chunks
            self._shares = (self._shares + 1) * np.exp(self._coefficient)
        action: Array = self._means[:, 0].astype(np.float32)
        for values in self._means, self._shares:
            values[:, :-1], values[:, -1] = values[:, 1:], 0
        return action
