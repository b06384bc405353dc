"""History, clocks, changing commands and height scans."""

import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import tomli_w
from scipy.spatial.transform import Rotation

from covey.core.data.episode_builder import episodes
from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.package.reader import Package
from covey.core.package.records import EPISODE_END, EPISODE_START, Marker
from covey.core.package.writer import PackageWriter
from covey.core.signals import JOINT_TARGET, Signal
from covey.core.system.files import scratch_writes
from covey.simulation.described import height_scan
from covey.simulation.described.description import FILE, HeightScan
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.loading import load_robot
from tests.simulation import walker

JOINTS = {"channel": "joint_position_rad"}
TARGETS = {"channel": "joint_target_rad", "transform": "action", "steps_ago": 1}
DESCRIPTION = {
    "model": "walker.xml",
    "commands": {"goal": {"ranges": [[-0.3, 0.3]], "every_s": 0.4}},
    "success": [
        JOINTS
        | {"columns": [0], "near": {"channel": "goal"}}
        | {"at_most": 0.05, "over": "mean", "after_s": 0.2}
    ],
    "contract": {
        "hardware": "walker",
        "control_hz": 50,
        "episode_steps": 50,
        "actuators": [
            {"name": name, "offset": 0.05, "scale": 0.5, "stiffness": 60, "damping": 1}
            for name in "abcd"
        ],
        "observation": [
            {"name": "goal", "size": 1, "history": 2},
            {"name": "joints", "size": 4, "history": 3, "source": JOINTS},
            {"name": "late", "size": 4, "history": 2, "source": JOINTS | {"steps_ago": 2}},
            {"name": "actions", "size": 4, "history": 3, "source": TARGETS},
        ],
    },
}


@pytest.fixture
def describe(tmp_path):
    def describe(model=walker.MODEL, **changes):
        (tmp_path / "walker.xml").write_text(model)
        (tmp_path / FILE).write_text(tomli_w.dumps(walker.changed(DESCRIPTION, changes)))
        return load_robot(tmp_path)

    return describe


def follow(observation):
    return (observation[:, 1:2] - 0.05) / 0.5 * [1, 0, 0, 0]


def run(robot, policy=follow, conditions=({},)):
    return run_episodes(robot, policy, conditions, np.random.default_rng(0), record=True, film=True)


def placed(robot, conditions=None):
    world = robot.world(1, np.random.default_rng(0))
    world.place(np.arange(1), conditions or {})
    return world


def lagged(rows, *ages):
    return np.hstack([rows[np.maximum(np.arange(len(rows)) - age, 0)] for age in ages])


@pytest.mark.parametrize("conditions", [{}, {"delay_s": 0.03}])
def test_a_history_is_oldest_first_and_starts_as_copies_of_the_first_frame(describe, conditions):
    robot = describe()
    (log,) = run(robot, conditions=[conditions]).logs
    seen, columns = log[OBSERVATION], robot.contract.columns
    assert (seen[:, columns("joints")] == lagged(log["joint_position_rad"], 2, 1, 0)).all()
    assert (seen[:, columns("late")] == lagged(log["joint_position_rad"], 3, 2)).all()
    last_actions = np.vstack([np.zeros(4), log[ACTION][:-1]])
    assert seen[:, columns("actions")] == pytest.approx(lagged(last_actions, 2, 1, 0), abs=1e-6)


def test_a_log_of_episodes_back_to_back_gives_the_simulators_histories(describe, tmp_path):
    robot = describe()
    logs = run(robot, conditions=[{}, {}]).logs
    time_s = 1_760_000_000 + np.arange(100) / 50
    rows = {name: np.vstack([log[name] for log in logs]) for name in logs[0]}
    rows[JOINT_TARGET] = robot.contract.targets(rows[ACTION]).astype(np.float32)
    with scratch_writes():
        writer = PackageWriter(tmp_path / "log")
        for name in rows.keys() - {OBSERVATION, ACTION}:
            writer.add(name, Signal(time_s, rows[name]))
        for step, kind in (0, EPISODE_START), (50, EPISODE_START), (99, EPISODE_END):
            writer.mark(Marker(time_s=time_s[step], kind=kind))
        writer.close()
    read = [episode for _, _, episode in episodes(Package(tmp_path / "log"), robot.contract)]
    for episode, log in zip(read, logs, strict=True):
        assert episode.channels[OBSERVATION] == pytest.approx(log[OBSERVATION], abs=1e-5)


def test_a_resumed_episode_keeps_its_history_and_holds_its_command(describe):
    robot = describe()
    outcomes = run(robot)
    seen, world = outcomes.logs[0][OBSERVATION][25], placed(robot)
    world.resume(np.arange(1), robot.model({}), outcomes.states[0, 25], seen)
    assert world.observe()[0] == pytest.approx(seen, abs=0.02)
    for _ in range(30):
        world.step(np.zeros((1, 4)), np.ones(1, bool))
    assert world.observe()[0, 1] == seen[1]


def test_commands_change_on_time_and_alike_whatever_the_robot_does(describe):
    robot = describe()
    first, second = (
        run(robot, policy).logs[0]["goal"] for policy in (follow, lambda seen: -follow(seen))
    )
    assert (first == second).all()
    assert (np.flatnonzero(np.diff(first[:, 0])) + 1).tolist() == [20]  # the last one runs on


def test_each_command_must_be_followed_and_not_their_mean(describe):
    robot, steps = describe(), iter(range(50))

    def late(observation):
        return follow(observation) + (0.4 if next(steps) < 20 else 0)

    assert run(robot, conditions=[{}] * 4).succeeded.all()
    assert not run(robot, late, [{}] * 4).succeeded.any()


def test_a_clock_may_have_phases_begin_with_cosines_and_rest_with_the_command(describe):
    clock = {"hz": 1.5, "phases_rad": [0.5, np.pi], "first": "cosine"}
    clocks = {"gait": clock, "resting": clock | {"zero_without": "goal", "zero_below": 0.15}}
    terms = [
        {"name": "goal", "size": 1, "history": 2},
        *({"name": name, "size": 4} for name in clocks),
    ]
    robot = describe(clocks=clocks, **{"contract.observation": terms})
    outcomes = run(robot, conditions=[{}] * 4)
    phases = 2 * np.pi * 1.5 * np.arange(50)[:, None] / 50 + [0.5, np.pi]
    for log in outcomes.logs:
        assert log["gait"] == pytest.approx(np.hstack([np.cos(phases), np.sin(phases)]), abs=1e-6)
        assert (log["resting"] == np.where(np.abs(log["goal"]) < 0.15, 0, log["gait"])).all()
    assert {bool(log["resting"][0].any()) for log in outcomes.logs} == {True, False}
    world, seen = placed(robot), outcomes.logs[0][OBSERVATION][7]
    world.resume(np.arange(1), robot.model({}), outcomes.states[0, 7], seen)
    assert world.steps[0] == 7


def test_a_description_that_uses_nothing_new_keeps_its_definition():
    definition = json.loads(load_robot("arm").definition)
    assert not {"held", "height_scans"} & definition.keys()
    assert all(isinstance(hz, float) for hz in definition["clocks"].values())
    go1 = load_robot(Path(__file__).parents[3] / "examples" / "go1")
    assert b'"commands":{"velocity_command":[[0.5,1.0],[-0.2,0.2],[-0.4,0.4]]}' in go1.definition


SCAN = {"height_scans": {"scan": {"size_m": [1.0, 0.5], "resolution_m": 0.5}}}
POINTS = np.array([(x, y) for y in (-0.25, 0.25) for x in (-0.5, 0, 0.5)])


def scan_at(robot, conditions, rotation):
    world, model = placed(robot, conditions), robot.model(conditions)
    state = robot.start_state(model)
    state[3], state[4:8] = 1.0, rotation.as_quat(scalar_first=True)
    world.resume(np.arange(1), model, state, np.zeros(robot.contract.observation_size))
    return world.channels()["scan"][0]


def test_a_scan_goes_forwards_first_and_turns_with_the_heading_alone(describe):
    step = '<worldbody><geom type="box" pos="-.25 .5 .1" size=".1 .1 .1"/>'  # to the front left
    robot = describe(walker.MODEL.replace("<worldbody>", step), **SCAN)
    turned = Rotation.from_euler("ZYX", [90, 20, -30], degrees=True)
    assert scan_at(robot, {}, turned) == pytest.approx([1, 1, 1, 1, 1, 0.8])
    assert len(height_scan.grid(HeightScan())) == 187


def test_a_scan_shows_a_slope_rising_uphill(describe):
    heights = scan_at(describe(**SCAN), {"slope_deg": 20}, Rotation.identity())
    slope = np.radians(20)
    assert heights == pytest.approx(1 / np.cos(slope) - POINTS[:, 0] * np.tan(slope))


def test_a_robot_on_a_slope_feels_where_gravity_points(describe):
    term = {"name": "down", "size": 3, "source": {"channel": "orientation", "transform": "gravity"}}
    world = placed(describe(**{"contract.observation": [term]}), {"slope_deg": 30})
    assert world.observe()[0] == pytest.approx([-0.5, 0, -np.sqrt(0.75)], abs=0.03)


def test_a_scan_of_rough_ground_is_what_mujocos_rays_find(describe):
    robot, rough = describe(**SCAN), {"roughness_m": 0.1, "terrain_seed": 3}
    data = mujoco.MjData(model := robot.model(rough))
    data.qpos[2] = 9
    mujoco.mj_forward(model, data)
    down = np.array([0, 0, -1.0])
    rays = [mujoco.mj_ray(model, data, [*point, 1], down, None, 1, -1, None) for point in POINTS]
    assert scan_at(robot, rough, Rotation.identity()) == pytest.approx(rays) and np.ptp(rays) > 0.01


def test_a_scan_keeps_itself_and_the_observation_out_of_clips(describe):
    robot = describe(**SCAN, **{"contract.observation": [{"name": "scan", "size": 6}]})
    assert not {"scan", OBSERVATION} & {channel.name for channel in robot.contract.clip_channels}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"contract.observation": [{"name": "gyro", "size": 3, "history": 0}]},
            r"gyro.history: [^;]*$",
        ),
        ({"contract.actuators": [{"name": "a", "stiffness": -1}]}, "actuators.a.stiffness"),
        ({"commands.goal.every_s": 0.2}, "every_s must be 0.24 or more"),
        ({"clocks": {"gait": {"hz": 1, "zero_without": "go"}}}, "go is not among the commands"),
        ({"height_scans": {"scan": {"body": "head"}}}, "height_scans.scan: .* named head"),
        ({"height_scans": {"scan": {"resolution_m": 0.001}}}, "raise resolution_m"),
        ({"held": [{"name": "a", "stiffness": 1}]}, "a must be a joint that is not in"),
    ],
)
def test_a_fault_is_named_by_its_term_or_table(describe, changes, message):
    with pytest.raises(InputError, match=message):
        describe(**changes)
