import pickle
import random
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from covey.core.data.episode_builder import episodes
from covey.core.episode import ACTION, OBSERVATION, OPERATOR
from covey.core.errors import InputError
from covey.core.model.mlp import Mlp
from covey.core.package.reader import Package
from covey.core.package.writer import PackageWriter
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.signals import JOINT_TARGET, Signal
from covey.core.system.files import scratch_writes
from covey.simulation.checkup import check_robot
from covey.simulation.described.description import FILE, TerminationRule
from covey.simulation.described.packing import files_of
from covey.simulation.described.terminations import TerminationManager
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.terrain import Ground
from covey.simulation.training import ppo, teaching

GO1 = Path(__file__).parents[3] / "examples" / "go1"

# Its actuators are out of order, one is a geared torque motor, and one joint has none.
CRANE = """<mujoco><compiler angle="radian"/><option integrator="implicitfast"/><worldbody>
<body name="mast" pos="0 0 1"><joint name="turn" axis="0 0 1"/><geom size=".1"/>
 <body name="jib"><joint name="luff" axis="0 1 0" range="-1 1"/>
  <geom type="capsule" size=".02" fromto="0 0 0 .4 0 0"/><site name="tip" pos=".4 0 0"/>
  <body name="hook" pos=".4 0 0"><joint name="swing" axis="0 1 0" damping=".01"/>
   <geom size=".02" pos="0 0 -.1"/></body></body></body></worldbody>
<actuator><motor joint="luff" gear="5" ctrlrange="-2 2"/>
 <position name="slew" joint="turn" kp="20" kv="2" forcerange="-7 7"/></actuator>
<sensor><framepos name="tip_m" objtype="site" objname="tip"/></sensor></mujoco>"""
CRANE_DESCRIPTION = """
model = "crane.xml"
motors = [{ joints = "luff", stiffness = 60, damping = 3 }]
commands = { goal = [[0.4, 0.8]] }
clocks = { beat = 0.5 }
[[success]]
channel = "joint_position_rad"
columns = [0]
near = { channel = "goal" }
at_most = 0.1
[contract]
hardware = "crane"
control_hz = 20
episode_steps = 20
actuators = [{ name = "slew" }, { name = "luff" }]
observation = [
    { name = "goal", size = 1 },
    { name = "tip_m", size = 3 },
    { name = "earlier", size = 2, source = { channel = "joint_position_rad", steps_ago = 3 } },
    { name = "last_action", size = 2, source = { channel = "action", steps_ago = 1 } },
    { name = "beat", size = 2 },
]
"""


@pytest.fixture
def crane(tmp_path):
    (folder := tmp_path / "crane").mkdir()
    (folder / "crane.xml").write_text(CRANE)
    (folder / FILE).write_text(CRANE_DESCRIPTION)
    return folder


@pytest.fixture(scope="module")
def go1():
    return load_robot(GO1)


def edit(folder, path, value):
    """None removes the key."""
    whole = table = tomllib.loads((folder / FILE).read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        table = table[key] if isinstance(key, int) else table.setdefault(key, {})
    if value is None:
        del table[last]
    else:
        table[last] = value
    (folder / FILE).write_text(tomli_w.dumps(whole))
    return folder


def to_goal(observation):
    return observation[:, :1] * [1, 0]


def wiggle(observation):
    return 0.1 * np.sin(8 * observation[:, -15:-3] + np.arange(12))


def run(robot, policy, conditions=({},), seed=0):
    return run_episodes(robot, policy, conditions, np.random.default_rng(seed), record=True)


def test_motors_follow_the_contracts_order_with_the_models_own_gains_and_limits(crane):
    robot = load_robot(crane)
    gains = [(motor.stiffness, motor.damping) for motor in robot.contract.actuators]
    assert gains == [(20, 2), (60, 3)]
    assert robot.torque_range().T.tolist() == [[-7, 7], [-10, 10]]


def test_success_is_what_the_description_says(crane):
    robot = load_robot(crane)
    assert run(robot, to_goal, [{}] * 4).succeeded.all()
    assert not run(robot, lambda seen: 0.5 * to_goal(seen), [{}] * 4).succeeded.any()


def test_a_sensor_of_the_model_is_a_channel_from_the_first_step(crane):
    (log,) = run(load_robot(crane), to_goal).logs
    turn = log["joint_position_rad"][:, 0]
    assert np.arctan2(log["tip_m"][:, 1], log["tip_m"][:, 0]) == pytest.approx(turn, abs=0.02)
    assert log["tip_m"][0, 2] == pytest.approx(1, abs=0.05)


def test_a_log_gives_the_observations_that_the_simulator_gave(go1, tmp_path):
    (log,) = run(go1, wiggle).logs
    time_s = 1_760_000_000 + np.arange(len(log[ACTION])) / 50
    channels = {name: log[name] for name in log.keys() - {OBSERVATION, ACTION}}
    channels[JOINT_TARGET] = go1.contract.targets(log[ACTION]).astype(np.float32)
    with scratch_writes():
        writer = PackageWriter(tmp_path / "log")
        for name, values in channels.items():
            writer.add(name, Signal(time_s, values))
        writer.close()
    ((_, _, read),) = episodes(Package(tmp_path / "log"), go1.contract)
    assert len(time_s) > 20
    assert read.channels[OBSERVATION] == pytest.approx(log[OBSERVATION][1:], abs=1e-5)


def test_a_term_from_the_past_repeats_its_first_value_and_then_lags(crane):
    robot = load_robot(crane)
    (log,) = run(robot, to_goal).logs
    earlier = log[OBSERVATION][:, robot.contract.columns("earlier")]
    assert (earlier == log["joint_position_rad"][[0, 0, 0, *range(17)]]).all()


def test_a_world_resumes_with_the_command_clock_and_history_that_the_policy_saw(crane):
    robot = load_robot(crane)
    (log,) = run(robot, to_goal).logs
    world, slot = robot.world(1, np.random.default_rng(9)), np.arange(1)
    world.place(slot, {})
    world.resume(slot, robot.model({}), robot.physics_state(log)[7], log[OBSERVATION][7])
    assert world.steps == [7]
    assert world.observe()[0] == pytest.approx(log[OBSERVATION][7], abs=0.01)


@pytest.mark.parametrize(
    ("source", "is_action"),
    [
        ({"channel": "action"}, True),
        ({"channel": "joint_position_rad", "transform": "action"}, False),
    ],
)
def test_under_a_delay_only_the_last_action_shows_what_was_sent(crane, source, is_action):
    term = {"name": "before", "size": 2, "source": source | {"steps_ago": 1}}
    robot = load_robot(edit(crane, "contract.observation.3", term))
    (log,) = run(robot, to_goal, [{"delay_s": 0.1}]).logs
    shown = log[OBSERVATION][1:, robot.contract.columns("before")]
    assert np.allclose(shown, log[ACTION][:-1]) == is_action


def test_a_huge_action_counts_as_not_finite_though_no_observation_shows_it(crane):
    assert run(load_robot(crane), lambda seen: np.full((len(seen), 2), 1e12)).not_finite.all()


def test_a_urdf_stands_on_its_feet_and_its_log_holds_its_state(go1):
    world, everyone = go1.world(1, np.random.default_rng(0)), np.ones(1, bool)
    world.place(np.arange(1), {})
    for _ in range(40):
        world.step(np.zeros((1, 12)), everyone)
    assert 0.24 < world.signals()["height_m"] < go1.height_m < 0.3
    error = (go1.physics_state(world.signals()) - world.states())[0, 1:] / go1.state_noise
    assert 0.5 < error.std() < 1.5
    assert np.isfinite(world.reward()).all() and np.isfinite(world.privileged()).all()


def test_each_standard_condition_changes_the_motion_and_none_the_draws(go1):
    names = [parameter.name for parameter in go1.parameters]
    assert len(names) == 7
    still = run(go1, wiggle).logs[0]
    for parameter in go1.parameters:
        harsh = (
            parameter.low if parameter.name in ("friction", "motor_strength") else parameter.high
        )
        log = run(go1, wiggle, [{parameter.name: (parameter.nominal + 4 * harsh) / 5}]).logs[0]
        rows = min(len(log[ACTION]), 70)
        moved = np.abs(log[OBSERVATION][:rows, :21] - still[OBSERVATION][:rows, :21])
        if parameter.name == "slope_deg":  # which the robot feels before it has moved
            assert moved[0, go1.contract.columns("gravity")].max() > 0.02
            moved[:, go1.contract.columns("gravity")] = 0
        assert moved[0].max() == 0 and moved.max() > 0.02, parameter.name


def test_a_robot_stands_on_a_clips_terrain(go1):
    ground = Ground(np.full((20, 20), -0.2), 0.1, 0.0, np.array([0, 0, 0.3]), Rotation.identity())
    model, world = go1.model_on({}, ground), go1.world(1, np.random.default_rng(0))
    world.place(np.arange(1), {})
    state = world.states()[0]
    state[3] += 0.1
    world.resume(np.arange(1), model, state, world.observe()[0])
    for _ in range(30):
        world.step(np.zeros((1, 12)), np.ones(1, bool))
    assert 0.34 < world.states()[0, 3] < 0.4


def test_a_urdf_finds_its_meshes_by_their_ros_package_and_a_fleet_keeps_them(tmp_path):
    folder = Path(shutil.copytree(GO1, tmp_path / "robot with spaces"))
    corners = [f"v {x} {y} {z}" for x in (-0.1, 0.1) for y in (-0.05, 0.05) for z in (-0.4, 0.05)]
    (folder / "meshes").mkdir()
    (folder / "meshes" / "keel.obj").write_text("\n".join([*corners, "f 1 2 3", "f 5 7 6\n"]))
    (folder / "secret.key").write_text("not a model")
    urdf = (folder / "go1.urdf").read_text()
    mesh = '<mesh filename="package://go1_description/meshes/keel.obj"/>'
    (folder / "go1.urdf").write_text(urdf.replace('<box size="0.3 0.09 0.11"/>', mesh))
    robot = load_robot(folder)
    assert robot.height_m == pytest.approx(0.4, abs=0.001)
    assert sorted(files_of(robot)) == [FILE, "go1.urdf", "meshes/keel.obj"]


def test_a_fleet_cannot_keep_a_robot_that_needs_files_outside_its_folder(crane):
    (crane / "crane.xml").write_text(
        CRANE.replace("<worldbody>", '<include file="../outside.xml"/><worldbody>')
    )
    (crane.parent / "outside.xml").write_text('<mujoco><option gravity="0 0 -9"/></mujoco>')
    with pytest.raises(InputError, match="move all that it needs into it"):
        files_of(load_robot(crane))


def test_a_ray_worker_needs_no_folder(tmp_path):
    robot = load_robot(shutil.copytree(GO1, tmp_path / "go1"))
    sent = pickle.dumps(robot)
    shutil.rmtree(tmp_path / "go1")
    assert pickle.loads(sent).model({"roughness_m": 0.1}).hfield_data.max() > 0.09


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model", "../crane/absent.xml", "not a file in this folder"),
        ("model", FILE, "MuJoCo cannot read it"),
        ("format", 2, "upgrade Covey"),
        ("motors", [], "luff has no position actuator"),
        ("motors.0.joints", "knee*", "matches none of turn, luff"),
        ("contract.actuators.0.name", "slow", "not among the model's joints: turn, luff, swing"),
        ("contract.actuators.1.name", "turn", "one joint twice"),
        ("contract.episode_steps", None, "episode_steps must be given"),
        ("contract.observation.0.size", 2, "has 2 values, and its source gives 1"),
        ("contract.observation.0.size", 10**9, "size must be a whole number"),
        ("contract.observation.1.name", "camera", "gives no channel camera"),
        ("contract.observation.3.source.steps_ago", 0, "the action that it is to choose"),
        ("contract.observation.2.source.transform", "body_frame", "the base is fixed"),
        ("contract.fall_limits", [{"channel": "upright", "floor": 0}], "no channel upright"),
        ("commands.action", [[0, 1]], "already a channel"),
        ("commands.goal", [[1, 0]], "lower bound first"),
        ("success", [], "success"),
        ("success.0.at_most", None, "give at_least, at_most or both"),
        ("success.0.columns", [0, 1], "near has 1"),
        ("success.0.columns", [2], "which has 2"),
        ("success.0.after_s", 1.0, "before the episode's end"),
        ("success.0.until_s", 0.04, "must last a control step"),
        ("success.0.at_least", 0.2, "lower bound first"),
        ("sites.windy", {"push_m_s": [0, 1]}, "push_m_s is not among this robot's conditions"),
        ("home.motor_strength", [0, 1], "widen conditions.motor_strength.range"),
        ("conditions.friction.nominal", 9, "must hold the nominal 9"),
        ("fitted", ["colour"], "colour is not among"),
        ("load_on", "cab", "nothing of that kind named cab"),
        ("start.scatter.hook", {"x_m": 1}, "not a loose body"),
    ],
)
def test_a_fault_in_a_description_is_named(crane, path, value, message):
    with pytest.raises(InputError, match=message) as error:
        load_robot(edit(crane, path, value))
    assert str(crane / FILE) in str(error.value)


def test_a_urdf_must_say_whether_its_base_moves(tmp_path):
    with pytest.raises(InputError, match='set base = "floating" or "fixed"'):
        load_robot(edit(Path(shutil.copytree(GO1, tmp_path / "go1")), "base", None))


def test_a_robot_needs_no_teacher_and_no_policy(crane):
    robot = load_robot(crane)
    assert teaching.operator(robot) is None
    assert not run(robot, to_goal).logs[0][OPERATOR].any()
    with pytest.raises(InputError, match="crane comes with no policy"):
        teaching.base_policy(robot)


@pytest.mark.parametrize(
    ("path", "value", "finding", "verdict", "message"),
    [
        ("clocks.beat", 1, "rest", "ok", "stays up"),
        ("clocks.beat", 1, "clips", "warning", "lacks the observation"),
        ("success.0.at_most", 5, "success", "warning", "doing nothing succeeds in 8"),
        ("contract.actuators.1.offset", 1.1, "targets", "warning", "outside its range"),
        (
            "contract.fall_limits",
            [{"channel": "goal", "floor": 1}],
            "rest",
            "failed",
            "starts past",
        ),
        ("contract.clip_channels", [{"name": "goal"}], "clips", "warning", "guess joint_position"),
        (
            "motors.0",
            {"joints": "luff", "stiffness": 1e8, "torque_limit": 1e9},
            "rest",
            "failed",
            "blows up",
        ),
    ],
)
def test_the_check_says_what_is_wrong(crane, path, value, finding, verdict, message):
    found = {check.name: check for check in check_robot(str(edit(crane, path, value)))}[finding]
    assert found.verdict == verdict and message in found.detail


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from([0.0, 0.7, 2.0, np.nan]), min_size=4, max_size=12),
    st.sampled_from(["now", "mean", "always", "ever"]),
)
def test_a_rule_judges_its_window_as_its_word_says(go1, values, over):
    rule = TerminationRule(channel="x", at_least=0.555, over=over, after_s=2.5)
    manager = TerminationManager(rule, go1.contract, 1, {})
    manager.restart(np.arange(1))
    for time_s, value in enumerate(values):
        manager.update({"x": np.array([[value]])}, np.array([50 * time_s]), np.ones(1, bool))
    window = np.array(values[3:])
    expected = {"now": window[-1], "mean": window.mean(), "always": window.min()}
    assert manager.holds[0] == (expected.get(over, np.nan_to_num(window).max()) >= 0.555)


@pytest.mark.filterwarnings("ignore:Inertia matrix")
def test_a_mangled_description_or_model_runs_or_is_refused(crane):
    rng, refused = random.Random(0), 0
    words = ["0", "-1", "1e30", "1e-30", "nan", "999999", "", "x", "0.5"]
    for _ in range(150):
        name, text = rng.choice([(FILE, CRANE_DESCRIPTION), ("crane.xml", CRANE)])
        spot = rng.choice(list(re.finditer(r"-?[\d.]+|\w+", text)))
        (crane / name).write_text(text[: spot.start()] + rng.choice(words) + text[spot.end() :])
        try:
            world = load_robot(crane).world(1, np.random.default_rng(0))
            world.place(np.arange(1), {})
            world.step(np.zeros((1, 2)), np.ones(1, bool))
        except InputError:
            refused += 1
        (crane / name).write_text(text)
    assert 50 < refused < 150


@pytest.mark.full_size
def test_the_reward_that_its_rules_give_teaches_the_task(crane):
    robot = load_robot(edit(crane, "contract.observation.1", None))
    network = MlpSpec.for_contract(robot.contract, (32,))
    start = Policy(robot.contract, network, network.initial_weights(np.random.default_rng(0)))
    config = ppo.PpoConfig(iterations=40, models=16, minibatch=512)
    taught = Mlp(network, ppo.train(robot, start, config, 0).weights)
    assert not run(robot, Mlp(network, start.weights).act, [{}] * 20).succeeded.any()
    assert run(robot, taught.act, [{}] * 20).succeeded.mean() >= 0.8
