"""What the simulator needs to know about a kind of robot."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias, runtime_checkable

import mujoco
import numpy as np

from covey.core.policy.contract import PolicyContract
from covey.core.values import Array
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.scenarios import Conditions, Scenario
from covey.simulation.terrain import Ground

TEACHER_FILE = "teacher.onnx"
BASE_FILE = "base.onnx"

Script: TypeAlias = Callable[[Array], Array]
"""Actions [n, actuators] for unrelated observations [n, observation]. It remembers nothing."""


class Acting(Protocol):
    """What the simulator uses of an `Actor`."""

    def reset(self, robots: Array) -> None: ...

    def drop_chunks(self, robots: Array) -> None: ...

    def act(self, observation: Array) -> Array: ...


@runtime_checkable
class MakesActors(Protocol):
    """A `PolicyRuntime`, or anything else that may remember. All its state is in its actors."""

    def actor(self, robots: int) -> Acting: ...


Controller: TypeAlias = MakesActors | Script


@dataclass(frozen=True)
class Joints:
    """The true state of the actuated joints, each [n, actuators]."""

    position: Array
    velocity: Array
    torque: Array  # that the motor gives


class World(ABC):
    """Many copies of one robot, each in a slot with its own conditions.

    A world draws the same random numbers whatever the robots do, so that two policies can be
    compared on the same episodes.
    """

    steps: Array  # control steps since each slot's episode began

    @abstractmethod
    def place(self, slots: Array, conditions: Conditions) -> None:
        """Put these slots under new conditions, and restart them."""

    @abstractmethod
    def restart(self, slots: Array) -> None:
        """Begin a new episode in these slots."""

    @abstractmethod
    def resume(self, slots: Array, model: mujoco.MjModel, state: Array, observation: Array) -> None:
        """Go on from one logged moment, in placed slots, with `model` in place of their own.

        `observation` is what the policy saw then. It holds what the physics `state` does not,
        such as the command and the last action.
        """

    @abstractmethod
    def states(self) -> Array:
        """MuJoCo's true state of each slot: time, positions, velocities, actuators' states."""

    @abstractmethod
    def joints(self) -> Joints: ...

    @abstractmethod
    def observe(self) -> Array:
        """What the policy sees, sensor noise included."""

    @abstractmethod
    def step(self, action: Array, active: Array) -> None:
        """Advance the slots of the mask `active` by one control step."""

    @abstractmethod
    def fallen(self) -> Array:
        """Which slots are past a fall limit of the contract."""

    @abstractmethod
    def signals(self) -> dict[str, Array]:
        """What a robot would log now: each of the contract's channels, as [n, width]."""

    @abstractmethod
    def on_task(self) -> Array:
        """Which slots have done what they were asked to, if they did not fall."""

    @abstractmethod
    def struggling(self) -> Array:
        """Where a watching operator would take over."""

    @abstractmethod
    def reward(self) -> Array:
        """The reward for the last step."""

    @abstractmethod
    def privileged(self) -> Array:
        """What a critic may see: the true state and conditions, scaled to about one."""


@dataclass(frozen=True)
class Parameter:
    """A condition, and the bounds between which it means something."""

    name: str
    nominal: float
    low: float
    high: float


class RobotKind(ABC):
    """What the simulator needs to know about a kind of robot. Most robots use `DescribedRobot`.

    Install a subclass under the entry point `covey.robots`. `load_robot` then finds it by name.

        robot: RobotKind = load_robot("quadruped")
    """

    contract: PolicyContract
    policies: Path  # may hold TEACHER_FILE and BASE_FILE
    scripted = False  # whether `prior` alone is the teleoperator, with no teacher
    definition = b""  # what else decides an episode's result, beside the contract and the model
    drift: float | None = None  # replaces fedsgd's default, if that is too noisy for the policy
    nominal_scenario: Scenario  # the conditions that the base policy was trained for
    sites: Sequence[Scenario]  # conditions that it was not trained for
    parameters: Sequence[Parameter]  # that a search for failures may vary
    fitted: Sequence[Parameter]  # that can be fitted to a clip
    state_names: Sequence[str]  # of each value of the physics state after its time
    state_noise: Array  # the standard deviation with which each is logged

    @property
    def all_scenarios(self) -> tuple[Scenario, ...]:
        return self.nominal_scenario, *self.sites

    @abstractmethod
    def model(self, conditions: Conditions) -> mujoco.MjModel:
        """The robot under these conditions."""

    @abstractmethod
    def world(
        self,
        slots: int,
        rng: np.random.Generator,
        *,
        training: bool = False,
        backend: Backend = MUJOCO,
    ) -> World:
        """An empty world. A training world may be coarser, and more varied."""

    @abstractmethod
    def physics_state(self, channels: Mapping[str, Array]) -> Array:
        """MuJoCo's state for each row of a log: the inverse of `World.signals`."""

    @abstractmethod
    def curriculum(self, kind: float, difficulty: float, rng: np.random.Generator) -> Conditions:
        """Training conditions. `kind` in [0, 1) picks the site; `difficulty` rises to 1."""

    @abstractmethod
    def prior(self, observation: Array) -> Array:
        """A scripted action, which the teacher learns to correct."""

    @property
    def bounds(self) -> Sequence[Parameter]:
        """What a scenario may ask of each condition. It may reach further than `parameters`."""
        return *self.fitted, *self.parameters

    def controls(self, targets: Array) -> Array:
        """The controls [..., nu] that give the model these targets [..., actuators]."""
        return targets

    def torque_range(self) -> Array:
        """[2, actuators]: the least and the most that each motor gives, in nominal conditions."""
        model = self.model({})
        ranges = np.sort(model.actuator_forcerange * model.actuator_gear[:, :1], axis=1)
        return np.where(model.actuator_forcelimited[:, None], ranges, [-np.inf, np.inf]).T

    def complete_states(self, logged: Array, targets: Array) -> Array:
        """Fill in what `physics_state` left NaN, in a log's states and given its targets."""
        model = self.model({})
        rest = np.concatenate([[0], model.qpos0, np.zeros(logged.shape[1] - 1 - model.nq)])
        states = np.where(np.isnan(logged), rest, logged)
        for state in states:
            mujoco.mj_normalizeQuat(model, state[1 : 1 + model.nq])
        return states

    def model_on(self, conditions: Conditions, ground: Ground) -> mujoco.MjModel | None:
        """The robot on a clip's terrain, or None if its floor is always the same."""
        return None

    def conditions_like(self, ground: Ground) -> Conditions:
        """Conditions whose own terrain resembles a clip's. `model_on` ignores them."""
        return {}
