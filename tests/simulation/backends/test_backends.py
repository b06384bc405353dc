"""One suite over both back ends, and what only Isaac Lab needs.

Everything that runs Isaac Lab is in this file, so that one process installs it and compiles its
kernels, and the tests share their workers.
"""

import copy
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from typer.testing import CliRunner

from covey.cli.try_it import sim
from covey.core.errors import InputError
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.server.api.operations.simulation import SimulatorChoice
from covey.simulation import validation
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.backends.isaac import install, layout
from covey.simulation.backends.isaac import physics as isaac_physics
from covey.simulation.backends.isaac.worker import wire
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.loading import load_robot
from covey.simulation.replay import fitting
from covey.simulation.replay.counterfactual import counterfactual
from covey.simulation.robot import BASE_FILE
from covey.simulation.training import refinement
from tests.services import CACHE
from tests.simulation.clips import clips_in, operator_of

services = pytest.mark.services
JOINTS, PLACE, HEIGHT = slice(8, 20), slice(1, 4), 3
FOOT_M = 0.022


@pytest.fixture(scope="module")
def isaac():
    arguments = ["setup", "isaaclab", "--dir", str(CACHE / "isaaclab"), "--json"]
    made = json.loads(CliRunner().invoke(sim.app, arguments, catch_exceptions=False).stdout)
    assert made["version"].startswith("Isaac Lab 3.0.0 (Newton 1.6.1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isaac_physics, "MAX_WORKERS", 2)
        yield Backend(name="isaaclab", python=made["python"])
    for worker in isaac_physics._workers:
        worker.close()


@pytest.fixture(params=["mujoco", pytest.param("isaaclab", marks=services)])
def backend(request):
    return MUJOCO if request.param == "mujoco" else request.getfixturevalue("isaac")


def standing(robot, count, floor_m=0.0):
    model, stance = robot.model({}), robot.contract.targets(np.zeros(12))
    state = np.tile(np.concatenate([[0], model.qpos0[:7], stance, np.zeros(18)]), (count, 1))
    state[:, HEIGHT] += floor_m
    return state


def swaying(robot, count, steps, size=0.4):
    phase = 2 * np.pi * 2 * np.arange(steps)[:, None] / 50 + np.arange(12)
    return np.tile(robot.contract.targets(size * np.sin(phase)), (count, 1, 1))


def play(backend, models, state, targets, control_hz=50):
    return backend.physics(models[0]).run(models, state, targets, control_hz)


def test_a_robot_stands_and_its_feet_carry_its_weight(quadruped, backend):
    models = [quadruped.model({}), quadruped.model({"load_kg": 4})]
    states, sensors = play(backend, models, standing(quadruped, 2), swaying(quadruped, 2, 40, 0))
    assert states.shape == (2, 40, 38)
    assert states[0, :, 0] == pytest.approx(np.arange(1, 41) / 50)
    assert 0.2 < states[1, -1, HEIGHT] < states[0, -1, HEIGHT] - 0.005
    weights = [9.81 * model.body_mass.sum() for model in models]
    assert sensors[:, -10:, 12:].sum(axis=2).mean(axis=1) == pytest.approx(weights, rel=0.05)


def test_slots_do_not_touch_each_other_and_a_run_repeats(quadruped, backend):
    models, state = [quadruped.model({})] * 3, standing(quadruped, 3)
    targets = swaying(quadruped, 3, 4)
    first = play(backend, models, state, targets)[0]
    state[1, HEIGHT], targets[2, 1, 0] = np.nan, np.inf
    second = play(backend, models, state, targets)[0]
    assert np.isnan(second[1:]).all()
    assert np.array_equal(first[0], second[0])


def test_a_rollout_that_diverges_is_nan_and_spoils_no_later_one(quadruped, backend):
    models, state = [quadruped.model({})] * 2, standing(quadruped, 2)
    wild = state.copy()
    wild[1, 20:] = 1e9
    assert np.isnan(play(backend, models, wild, swaying(quadruped, 2, 2))[0][1]).all()
    assert np.isfinite(play(backend, models, state, swaying(quadruped, 2, 2))[0]).all()


def test_a_tilted_and_spinning_body_falls_as_newton_says(quadruped, backend):
    state, model = standing(quadruped, 1, 5.0), quadruped.model({"load_kg": 5, "load_x_m": 0.1})
    state[0, 4:8], state[0, 20:26] = [0.5, 0.5, -0.1, 0.7], [1, 0, 0, 0, 0, 3]
    data, centres = mujoco.MjData(model), []
    (states,), _ = play(backend, [model], state, swaying(quadruped, 1, 10, 0))
    for values in state[0], states[-1]:
        data.qpos[:], data.qvel[:] = values[1:20], values[20:]
        mujoco.mj_forward(model, data)
        mujoco.mj_subtreeVel(model, data)
        centres.append((data.subtree_com[1].copy(), data.subtree_linvel[1].copy()))
    (start, speed), (end, _) = centres
    assert end == pytest.approx(start + 0.2 * speed - [0, 0, 9.81 * 0.2**2 / 2], abs=0.006)
    assert states[-1, 25] == pytest.approx(3, abs=0.5)


@services
def test_isaac_lab_agrees_with_mujoco_for_two_seconds_under_each_condition(quadruped, isaac):
    sites = [{}, {"friction": 0.06}, {"load_kg": 8, "load_x_m": 0.05}, {"damping": 2}]
    sites += [{"motor_strength": 0.7}, {"slope_deg": 10, "uphill_rad": 1}, {}, {}, {}]
    models = [quadruped.model(site) for site in sites]
    models[-3].jnt_stiffness[1:], models[-3].dof_frictionloss[6:] = 3, 0.5
    models[-2].actuator_forcerange[:] = -6, 6
    models[-1].jnt_range[3::3] = -1.85, -1.75
    given = models, standing(quadruped, len(sites)), swaying(quadruped, len(sites), 100)
    (theirs, felt), (ours, feeling) = play(MUJOCO, *given), play(isaac, *given)
    assert np.abs(ours - theirs)[..., JOINTS].max() < 0.05
    assert np.abs(ours - theirs)[..., PLACE].max() < 0.01
    assert np.abs(feeling - felt)[..., :12].max() < 0.01
    assert np.abs(theirs[1:] - theirs[0])[..., JOINTS].max(axis=(1, 2)).min() > 0.1


@services
def test_replay_in_isaac_lab_finds_the_friction_of_a_clip_from_mujoco(quadruped, isaac):
    (clip,) = clips_in(quadruped, [{"friction": 0.05}], 11, seconds=0.7)
    fit = fitting.fit(quadruped, clip, isaac)
    assert fit.explains
    assert fit.conditions["friction"] == pytest.approx(0.05, abs=0.05)
    outcome = counterfactual(quadruped, clip, fit, operator_of(quadruped), backend=isaac)
    assert not outcome.would_fall


@pytest.fixture(scope="module")
def grounds(quadruped):
    """Raised by 0.3 m, a pit, and a ramp that grips beside one that does not."""
    x = np.linspace(-6, 6, 101) * np.ones((101, 1))
    shapes = (0.3 + 0 * x, 0.3 * (np.abs(x) > 1), *[np.clip(0.3 - 0.1 * x, 0, 1)] * 2)
    models = [quadruped.model({"roughness_m": 1, "friction": mu}) for mu in (0.8, 0.8, 0.8, 0.02)]
    for model, heights in zip(models, shapes, strict=True):
        model.hfield_data[:] = heights.ravel()
    state = standing(quadruped, 4, np.array([0.3, 0.0, 0.32, 0.32]))
    ends = {}

    def after_standing(backend):
        if backend not in ends:
            _, sensors = play(backend, models, state, swaying(quadruped, 4, 40, 0))
            ends[backend] = sensors[:, -1, :12].reshape(4, 4, 3).mean(axis=1)
        return ends[backend]

    return after_standing


def test_a_height_field_keeps_its_height(grounds, backend):
    assert grounds(backend)[0, 2] == pytest.approx(0.3 + FOOT_M, abs=0.01)


def test_a_pit_is_not_covered_by_its_convex_hull(grounds, backend):
    assert grounds(backend)[1, 2] == pytest.approx(FOOT_M, abs=0.01)


def test_a_height_field_keeps_its_friction(grounds, backend):
    gripping, sliding = grounds(backend)[2:, 0]
    assert abs(gripping) < 0.05
    assert sliding > 0.15


@services
def test_validation_runs_in_isaac_lab_and_names_it(quadruped, isaac):
    brief = copy.copy(quadruped)
    brief.contract = quadruped.contract.model_copy(update={"episode_steps": 4})
    brief.sites = quadruped.sites[:1]
    policy = from_onnx((quadruped.policies / BASE_FILE).read_bytes())
    onnx = to_onnx(replace(policy, contract=brief.contract))
    tiny = ValidationSettings(episodes=2, edge_episodes=1, search_episodes=0, failures=0)
    ours, theirs = (
        validation.validate(brief, onnx, onnx, settings=tiny, backend=backend)
        for backend in (isaac, MUJOCO)
    )
    assert ours.dossier.simulator == isaac.version()
    assert not ours.validation.passed
    power = [result.dossier.results[0].after.power_w for result in (ours, theirs)]
    assert power[0] != power[1]
    assert power[0] == pytest.approx(power[1], rel=0.01)


@services
def test_refinement_takes_steps_in_isaac_lab(quadruped, isaac, monkeypatch):
    (clip,) = clips_in(quadruped, [{"friction": 0.06}], 12, seconds=1)
    scenarios = [refinement.clip_scenario(quadruped, clip, fitting.fit(quadruped, clip), 1.0)]
    start = from_onnx((quadruped.policies / BASE_FILE).read_bytes())
    monkeypatch.delattr("covey.simulation.backends.physics.MujocoPhysics.run")
    settings = refinement.Refining(iterations=2, models=4)
    refined = refinement.refine(quadruped, start, scenarios, settings, backend=isaac)
    assert 0 < np.abs(refined.weights - start.weights).max() < 0.1


def test_an_arm_on_a_fixed_base_lifts_a_loose_box_unless_it_is_slippery(backend):
    arm = load_robot("arm")
    models = [arm.model({}), arm.model({"friction": 0.02})]
    state = np.tile(arm.start_state(models[0]), (2, 1))
    around = [0, 0, -0.095, 0.03, 0.03]
    state[:, 1:13] = [*around, 0.5, 0, 0.02, 1, 0, 0, 0]
    targets = np.repeat([around, around], 20, axis=0).reshape(2, 20, 5)
    targets[:, :, 3:], targets[:, 8:, 2] = 0.004, np.linspace(-0.095, 0, 12)
    held, dropped = play(backend, models, state, targets, 25)[0][:, -1, 8]
    assert held > 0.08
    assert dropped == pytest.approx(0.02, abs=0.005)


@services
def test_the_worker_opens_no_connection_and_loads_no_covey_code(quadruped, isaac):
    play(isaac, [quadruped.model({})], standing(quadruped, 1), swaying(quadruped, 1, 1))
    worker = psutil.Process(isaac_physics._workers[-1].process.pid)
    assert worker.net_connections("inet") == []
    sources = Path(wire.__file__).parent.glob("*.py")
    assert not any("covey" in source.read_text() for source in sources)


@services
def test_the_worker_ends_when_its_parent_is_killed(isaac):
    script = (
        "import sys, pathlib; from covey.simulation.backends.isaac.physics import Worker; "
        "worker = Worker(pathlib.Path(sys.argv[1]), 'cpu'); print(worker.process.pid); input()"
    )
    command, pipe = [sys.executable, "-u", "-c", script, isaac.python], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        scratch = Path(worker.cwd())
        parent.kill()
    for _ in range(600):
        if not psutil.wait_procs([worker], 0.1)[1] or worker.status() == psutil.STATUS_ZOMBIE:
            break
    assert not scratch.exists()


@services
def test_a_worker_that_died_is_replaced(isaac):
    version = isaac.version()
    for worker in isaac_physics._workers:
        worker.process.kill()
        worker.process.wait()
    assert isaac.version() == version
    assert [worker.process.poll() for worker in isaac_physics._workers] == [None]


@pytest.mark.parametrize(
    ("body", "rest", "named"),
    [
        ('<joint name="hip" type="ball"/>', "", "the ball joint hip"),
        ('<joint/><joint axis="1 0 0"/>', "", "several joints in the body link"),
        ('<joint/><geom name="egg" type="ellipsoid" size="1 1 2"/>', "", "the ellipsoid geom egg"),
        ('<joint name="j"/>', '<equality><joint joint1="j"/></equality>', "equality constraints"),
        ("<joint/>", '<option integrator="RK4"/>', "the integrator rk4"),
        ("<joint/>", '<option><flag gravity="disable"/></option>', "the option disableflags"),
        (
            '<joint name="j"/>',
            '<actuator><position joint="j"/><position joint="j"/></actuator>',
            "actuator 1",
        ),
    ],
)
def test_what_isaac_lab_cannot_carry_is_refused_by_name(body, rest, named):
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><geom type="plane" size="1 1 1"/>'
        f'<body name="link"><geom size="1"/>{body}</body></worldbody>{rest}</mujoco>'
    )
    with pytest.raises(InputError, match=f"cannot carry .*{named}"):
        Backend(name="isaaclab").physics(model)


def test_a_missing_or_wrong_install_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_ISAACLAB", str(tmp_path))
    with pytest.raises(InputError, match="run `covey sim setup isaaclab`"):
        Backend(name="isaaclab").version()
    with pytest.raises(InputError, match="not a program"):
        Backend(name="isaaclab", python=tmp_path / "absent").version()
    with pytest.raises(InputError, match=r"No package metadata .* isaaclab.*covey sim setup"):
        Backend(name="isaaclab", python=sys.executable).version()
    with pytest.raises(InputError, match="its process ended"):
        Backend(name="isaaclab", python="false").version()


def test_setup_touches_no_folder_in_use_and_leaves_a_failed_install_unusable(tmp_path, monkeypatch):
    (conda := tmp_path / "micromamba").write_text("#!/bin/sh\necho $@; exit 1")
    conda.chmod(0o755)
    with pytest.raises(InputError, match="already in use"):
        install.setup(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("COVEY_ISAACLAB", str(folder := tmp_path / "isaac"))
    for _ in range(2):
        with pytest.raises(InputError, match=r"setup\.log: the install failed"):
            install.setup(folder)
    assert "--override-channels --channel conda-forge" in (folder / "setup.log").read_text()
    with pytest.raises(InputError, match="not installed"):
        install.python(None)


def test_options_go_over_a_fleets_simulator():
    fleets = Backend(name="isaaclab", python="mine", device="cuda:1")
    assert SimulatorChoice(device="cpu").over(fleets) == Backend(name="isaaclab", python="mine")
    assert SimulatorChoice(backend="mujoco").over(fleets).name == "mujoco"
    with pytest.raises(InputError, match="add --backend isaaclab"):
        SimulatorChoice(device="cuda:0").over()
    with pytest.raises(InputError, match="use cpu, cuda or cuda:N"):
        SimulatorChoice(device="gpu").over(fleets)


def test_models_share_a_layout_unless_their_structure_differs(quadruped):
    sites = {}, {"load_kg": 3, "friction": 0.1}, {"roughness_m": 0.1}, {"roughness_m": 0.2}
    flat, loaded, rough, rougher = (layout.structure(quadruped.model(site)) for site in sites)
    assert flat == loaded != rough == rougher


@given(
    st.dictionaries(
        st.sampled_from(["state", "größe", ""]),
        arrays.arrays(st.sampled_from("dfi?"), arrays.array_shapes(min_dims=0, min_side=0)),
    ),
    st.data(),
)
def test_a_message_arrives_whole_or_is_refused(sent, data):
    wire.send(sink := io.BytesIO(), {"do": "run"}, sent)
    fields, received = wire.receive(io.BytesIO(message := bytearray(sink.getvalue())))
    assert fields == {"do": "run"}
    np.testing.assert_equal(received, sent)
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(message[: data.draw(st.integers(0, len(message) - 1))]))


def test_a_message_cannot_hold_objects():
    wire.send(sink := io.BytesIO(), {}, {"thing": np.array([print])})
    with pytest.raises(ValueError, match="does not hold numbers"):
        wire.receive(io.BytesIO(sink.getvalue()))
