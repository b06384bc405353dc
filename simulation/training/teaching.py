"""Make a simulated robot's two policies from scratch: its teleoperator and its base policy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from covey.core.errors import InputError
from covey.core.inference.actor import Actor
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import write_atomically
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.episodes.driver import require_no_cameras
from covey.simulation.robot import BASE_FILE, TEACHER_FILE, Controller, RobotKind
from covey.simulation.training import ppo
from covey.simulation.training.imitation import imitate


def teleoperator(robot: RobotKind, teacher_onnx: bytes) -> Controller:
    """The stand-in for a person: the robot's scripted prior, corrected by the teacher."""
    teacher = PolicyRuntime(teacher_onnx)
    require_no_cameras(teacher)
    if teacher.has_memory or teacher.chunk > 1 or robot.contract.choices:
        return _Teleoperator(robot, teacher)
    return lambda observation: _corrected(robot, observation, teacher(observation))


@dataclass(frozen=True)
class _Teleoperator:
    """One whose teacher has to see every step."""

    robot: RobotKind
    teacher: PolicyRuntime

    def actor(self, robots: int) -> "_TeleoperatorActor":
        return _TeleoperatorActor(self.robot, self.teacher.actor(robots))


@dataclass(frozen=True)
class _TeleoperatorActor:
    robot: RobotKind
    teacher: Actor

    def reset(self, robots: Array) -> None:
        self.teacher.reset(robots)

    def drop_chunks(self, robots: Array) -> None:
        self.teacher.drop_chunks(robots)

    def act(self, observation: Array) -> Array:
        return _corrected(self.robot, observation, self.teacher.act(observation))


def _corrected(robot: RobotKind, observation: Array, correction: Array) -> Array:
    limit = robot.contract.action_limit or np.inf
    return np.asarray(np.clip(robot.prior(observation) + correction, -limit, limit), np.float32)


def operator(robot: RobotKind, folder: Path | None = None) -> Controller | None:
    """The robot's teleoperator, if it has a script or a teacher. `folder` holds another teacher."""
    if robot.scripted:
        return robot.prior
    teacher = (folder or robot.policies) / TEACHER_FILE
    return teleoperator(robot, teacher.read_bytes()) if teacher.is_file() else None


def base_policy(robot: RobotKind) -> Path:
    """The file of the policy that comes with the robot."""
    if not (path := robot.policies / BASE_FILE).is_file():
        raise InputError(
            f"{robot.contract.hardware} comes with no policy, for there is no {path}; "
            "give your own, or train one with `covey sim teach`"
        )
    return path


def teach(
    robot: RobotKind, out: Path, seed: int, config: ppo.PpoConfig, progress: Progress = silent
) -> None:
    """Train the teacher in all conditions, and a base that imitates it in the nominal scenario.

    A robot with a scripted teleoperator needs no teacher.
    """
    rng = np.random.default_rng(seed)

    def untrained(*hidden: int) -> Policy:
        architecture = MlpSpec.for_contract(robot.contract, hidden)
        return Policy(robot.contract, architecture, architecture.initial_weights(rng))

    expert: Controller = robot.prior
    if not robot.scripted:
        teacher = to_onnx(ppo.train(robot, untrained(128, 128), config, seed, progress))
        write_atomically(out / TEACHER_FILE, teacher)
        expert = teleoperator(robot, teacher)
    base = imitate(robot, expert, untrained(64, 64), robot.nominal_scenario, rng, progress=progress)
    write_atomically(out / BASE_FILE, to_onnx(base))


def examine(
    robot: RobotKind, folder: Path, progress: Progress = silent, episodes: int = 40
) -> dict[str, dict[str, float]]:
    """The success of both policies, in the nominal scenario and at each site."""
    controllers: dict[str, Controller] = {}
    if expert := operator(robot, folder):
        controllers["teleoperator"] = expert
    controllers["base"] = PolicyRuntime((folder / BASE_FILE).read_bytes())
    scores: dict[str, dict[str, float]] = {}
    for name, controller in controllers.items():
        rng, scores[name] = np.random.default_rng(0), {}
        for scenario in robot.all_scenarios:
            conditions = [scenario.draw(rng) for _ in range(episodes)]
            succeeded = run_episodes(robot, controller, conditions, rng).succeeded
            scores[name][scenario.name] = float(succeeded.mean())
        progress("Testing", len(scores), len(controllers))
    return scores
