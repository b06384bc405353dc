"""Try a simulated robot, and say what is wrong with it."""

import numpy as np

from covey.core.episode import OBSERVATION
from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.core.system.checkup import Caution, CheckResult, examine
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import Outcomes, run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.robot import BASE_FILE, Controller, RobotKind, Script
from covey.simulation.scenarios import Scenario
from covey.simulation.training import teaching

_EPISODES = 8
_SETTLED_SPEED = 100.0  # in rad/s or m/s; past this, a robot that holds still has blown up


def check_robot(name: str) -> list[CheckResult]:
    """Run each check on a robot. Raises InputError if it cannot be loaded."""
    robot = load_robot(name)
    idle = _run(robot, _idle(robot), robot.nominal_scenario)
    return examine(
        model=lambda: _model(robot),
        targets=lambda: _targets(robot),
        rest=lambda: _rest(robot),
        success=lambda: _success(idle),
        conditions=lambda: _conditions(robot),
        clips=lambda: _clips(robot, idle),
        teleoperator=lambda: _teleoperator(robot),
        policy=lambda: _policy(robot),
    )


def _idle(robot: RobotKind) -> Script:
    def act(observation: Array) -> Array:
        return np.zeros((len(observation), len(robot.contract.actuators)), dtype=np.float32)

    return act


def _run(robot: RobotKind, controller: Controller, scenario: Scenario) -> Outcomes:
    rng = np.random.default_rng(0)
    return run_episodes(robot, controller, scenario.spread(_EPISODES, rng), rng, record=True)


def _model(robot: RobotKind) -> str:
    model, contract = robot.model({}), robot.contract
    return (
        f"{model.body_subtreemass[0]:.3g} kg, {model.nu} actuators and "
        f"{contract.observation_size} observation values, at {contract.control_hz:g} Hz "
        f"with physics steps of {1000 * model.opt.timestep:.3g} ms"
    )


def _targets(robot: RobotKind) -> str:
    model = robot.model({})
    for actuator, joint in zip(robot.contract.actuators, model.actuator_trnid[:, 0], strict=True):
        low, high = model.jnt_range[joint]
        if model.jnt_limited[joint] and not low <= actuator.offset <= high:
            raise Caution(
                f"{actuator.name} has the offset {actuator.offset:g}, outside its range of "
                f"{low:.3g} to {high:.3g}; check the joints' order, signs and units"
            )
    return "each actuator's offset is within its joint's range"


def _rest(robot: RobotKind) -> str:
    world, all_slots = robot.world(1, np.random.default_rng(0)), np.ones(1, dtype=bool)
    world.place(np.arange(1), {})
    if world.fallen().any():
        raise InputError("it starts past a fall limit; correct the start pose or the limits")
    hz, steps = robot.contract.control_hz, robot.contract.episode_steps or 1
    for step in range(1, min(round(2 * hz), steps) + 1):
        world.step(_idle(robot)(world.observe()), all_slots)
        if not (np.abs(world.joints().velocity) < _SETTLED_SPEED).all():
            raise InputError(
                f"the simulation blows up after {step / hz:.2g} s; "
                "shorten timestep_s, or give the motors armature or less stiffness"
            )
        if world.fallen().any():
            raise Caution(
                f"it falls after {step / hz:.2g} s with no action. A biped may; "
                "otherwise check the motors' stiffness and the start pose"
            )
    return "it stays up with no action"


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
    if missing := dict.fromkeys(name.partition("[")[0] for name in unknown):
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
    return _nominal_success(robot, operator)


def _policy(robot: RobotKind) -> str:
    if not (robot.policies / BASE_FILE).is_file():
        return "none comes with it; bring yours with `covey policy adopt`"
    policy = PolicyRuntime(teaching.base_policy(robot).read_bytes())
    if policy.header.contract.differences(robot.contract):
        raise InputError(f"{BASE_FILE} has another contract; train it again with `covey sim teach`")
    return _nominal_success(robot, policy)


def _nominal_success(robot: RobotKind, controller: Controller) -> str:
    count = int(_run(robot, controller, robot.nominal_scenario).succeeded.sum())
    text = f"it succeeds in {count} of {_EPISODES} episodes of the nominal scenario"
    if count < _EPISODES / 2:
        raise Caution(text)
    return text
