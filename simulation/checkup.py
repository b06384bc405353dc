"""Try a simulated robot, and say what is wrong with it."""

from pathlib import Path

import numpy as np

from covey.core.episode import OBSERVATION
from covey.core.errors import InputError
from covey.core.onnx_import import export_warnings, for_contract
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.checkup import Caution, CheckResult, examine
from covey.core.values import Array
from covey.simulation import physics_checks
from covey.simulation.described.layout import INTERNAL
from covey.simulation.described.robot import DescribedRobot
from covey.simulation.episodes.closed_loop import Outcomes, run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.robot import BASE_FILE, Controller, RobotKind, Script
from covey.simulation.scenarios import Conditions
from covey.simulation.training import teaching

_EPISODES = 8


def check_robot(name: str, policy: Path | None = None) -> list[CheckResult]:
    """Run each check on a robot, and on `policy` in place of the one that comes with it.

    `policy` is an ONNX file, as exported or with a contract. Raises InputError if the robot or the
    file cannot be read.
    """
    robot, onnx = load_robot(name), read_policy(policy) if policy else b""
    idle = _run(robot, _idle(robot))
    return examine(
        model=lambda: _model(robot),
        targets=lambda: physics_checks.targets(robot),
        contacts=lambda: physics_checks.contacts(robot),
        rest=lambda: physics_checks.rest(robot),
        motors=lambda: _motors(robot, idle),
        observation=lambda: physics_checks.observations(robot, idle),
        success=lambda: _success(idle),
        conditions=lambda: _conditions(robot),
        clips=lambda: _clips(robot, idle),
        teleoperator=lambda: _teleoperator(robot),
        policy=lambda: _own_policy(robot, onnx, policy) if policy else _base_policy(robot),
    )


def _idle(robot: RobotKind) -> Script:
    def act(observation: Array) -> Array:
        return np.zeros((len(observation), len(robot.contract.actuators)), dtype=np.float32)

    return act


def _nominal_conditions(robot: RobotKind) -> list[Conditions]:
    return robot.nominal_scenario.spread(_EPISODES, np.random.default_rng(0))


def _run(robot: RobotKind, controller: Controller) -> Outcomes:
    conditions, rng = _nominal_conditions(robot), np.random.default_rng(0)
    return run_episodes(robot, controller, conditions, rng, record=True, film=True)


def _model(robot: RobotKind) -> str:
    model, contract = robot.model({}), robot.contract
    summary = (
        f"{model.body_subtreemass[0]:.3g} kg, {len(contract.actuators)} actuators and "
        f"{contract.observation_size} observation values, at {contract.control_hz:g} Hz "
        f"with physics steps of {1000 * model.opt.timestep:.3g} ms"
    )
    return "; ".join([summary, *(robot.changes if isinstance(robot, DescribedRobot) else ())])


def _motors(robot: RobotKind, idle: Outcomes) -> str:
    load = physics_checks.motor_load(robot, idle, _nominal_conditions(robot))
    load.require_smooth("with no action")
    if names := load.always_saturated():
        raise InputError(
            f"with no action, motors stay at their torque limits: {names}; "
            "check the limits, the masses and the offsets"
        )
    return "none chatters or stays at its torque limit with no action"


def _success(idle: Outcomes) -> str:
    if (count := int(idle.succeeded.sum())) > _EPISODES / 2:
        raise Caution(
            f"doing nothing succeeds in {count} of {_EPISODES} episodes, so the gates may pass "
            "a policy that does nothing; tighten the rules of success"
        )
    return f"doing nothing succeeds in {count} of {_EPISODES} episodes"


def _conditions(robot: RobotKind) -> str:
    scenarios = robot.all_scenarios
    world = robot.world(len(scenarios), np.random.default_rng(0))
    for slot, scenario in enumerate(scenarios):
        world.place(np.array([slot]), scenario.upper_bounds())
    for _ in range(round(robot.contract.control_hz)):
        world.step(_idle(robot)(world.observe()), ~world.fallen())
    diverged = np.flatnonzero(~np.isfinite(world.states()).all(axis=1))
    if broken := [scenarios[slot].name for slot in diverged]:
        raise InputError(f"the simulation diverges in {', '.join(broken)}; shorten timestep_s")
    return f"it runs in {', '.join(scenario.name for scenario in scenarios)}"


def _clips(robot: RobotKind, idle: Outcomes) -> str:
    logged = {channel.name: idle.logs[0][channel.name] for channel in robot.contract.clip_channels}
    known = np.isfinite(robot.physics_state(logged)[0, 1:])
    unknown = (name for name, fine in zip(robot.state_names, known, strict=True) if not fine)
    missing = dict.fromkeys(name.partition("[")[0] for name in unknown)
    missing.pop(INTERNAL, None)  # replay finds it from the actions
    if missing:
        raise Caution(
            f"replay must guess {', '.join(missing)}; add what is measured to clip_channels"
        )
    if OBSERVATION not in logged:
        raise Caution(
            "a clip lacks the observation, so no other policy can be tried from it; "
            "add it to clip_channels if it may leave the robot"
        )
    return f"a clip holds {', '.join(logged)}"


def _teleoperator(robot: RobotKind) -> str:
    if (operator := teaching.operator(robot)) is None:
        raise Caution("there is none, so nothing corrects a policy; `covey sim teach` trains one")
    return _nominal_success(_run(robot, operator))


def _base_policy(robot: RobotKind) -> str:
    if not (robot.policies / BASE_FILE).is_file():
        return "none comes with it; try yours with --policy"
    policy = PolicyRuntime(teaching.base_policy(robot).read_bytes())
    if policy.header.contract.differences(robot.contract):
        raise InputError(f"{BASE_FILE} has another contract; train it again with `covey sim teach`")
    outcomes = _run(robot, policy)
    _check_motors_under(robot, outcomes)
    return _nominal_success(outcomes)


def _own_policy(robot: RobotKind, onnx: bytes, path: Path) -> str:
    onnx = for_contract(robot.contract, onnx, path)
    outcomes = _run(robot, PolicyRuntime(onnx))
    if outcomes.succeeded.sum() < _EPISODES / 2 and (warnings := export_warnings(onnx)):
        raise InputError("; ".join([_successes(outcomes), *warnings]))
    _check_motors_under(robot, outcomes)
    try:
        return _nominal_success(outcomes)
    except Caution as too_few:
        raise InputError(
            f"{too_few}, too few to adopt it; compare the contract with the code that runs the "
            "policy: the order of terms and joints, offsets, scales, rate and gains"
        ) from None


def _check_motors_under(robot: RobotKind, outcomes: Outcomes) -> None:
    """A gripper may squeeze at its limit on purpose, so that fails only a policy that fails."""
    load = physics_checks.motor_load(robot, outcomes, _nominal_conditions(robot))
    load.require_smooth("under the policy")
    if names := load.always_saturated():
        text = f"{_successes(outcomes)}, and keeps motors at their torque limits: {names}"
        if outcomes.succeeded.sum() < _EPISODES / 2:
            raise InputError(f"{text}; check those limits, the gains and the actions' scales")
        raise Caution(text)


def _nominal_success(outcomes: Outcomes) -> str:
    if outcomes.succeeded.sum() < _EPISODES / 2:
        raise Caution(_successes(outcomes))
    return _successes(outcomes)


def _successes(outcomes: Outcomes) -> str:
    count = int(outcomes.succeeded.sum())
    return f"it succeeds in {count} of {_EPISODES} episodes of the nominal scenario"
