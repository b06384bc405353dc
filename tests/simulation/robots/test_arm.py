from functools import partial
from pathlib import Path

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from covey.core.episode import OPERATOR, Episode
from covey.core.model.onnx_file import read_policy
from covey.core.runtime import PolicyRuntime
from covey.lab.simulate.settings import read_run
from covey.lab.simulate.simulation import simulate
from covey.simulation import validation
from covey.simulation.backends.choice import Backend
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.loading import load_robot
from covey.simulation.replay import fitting
from covey.simulation.replay.counterfactual import counterfactual, why_unanswerable
from covey.simulation.robots.arm import camera
from covey.simulation.robots.arm.robot import OBJECTS
from covey.simulation.training import refinement, teaching
from covey.simulation.training.ppo import PpoConfig
from tests.support import clip_at, episode

RUN = Path(__file__).parents[3] / "examples" / "runs" / "arm.toml"
EACH_OBJECT = [{"object": index} for index in range(len(OBJECTS))]


@pytest.fixture(scope="module")
def arm():
    return load_robot("arm")


@pytest.fixture(scope="module")
def base(arm):
    return teaching.base_policy(arm).read_bytes()


def run(arm, policy, conditions, **options):
    return run_episodes(arm, policy, conditions, np.random.default_rng(3), record=True, **options)


@pytest.mark.parametrize("index", range(len(OBJECTS)))
def test_the_depth_picture_is_what_mujocos_rays_see(arm, index):
    rng, solid, model = np.random.default_rng(index), OBJECTS[index], arm.model({"object": index})
    data, on_object = mujoco.MjData(model), 0
    model.geom_group[:] = 1
    model.geom("floor").group = model.geom("object").group = 0
    for _ in range(10):
        joints = arm.contract.targets(rng.uniform(-0.6, 0.6, (1, 5)))
        position = np.array([[0.35, 0, 0.035]]) + rng.uniform(-0.02, 0.02, 3) * [1, 1, 0]
        turn = Rotation.random(rng=rng).as_quat(scalar_first=True)[None]
        data.qpos[:] = np.hstack([joints, position, turn])
        mujoco.mj_kinematics(model, data)
        hand, groups = data.body("hand"), np.array([1, 0, 0, 0, 0, 0], np.uint8)
        rays = camera.RAYS @ hand.xmat.reshape(3, 3).T
        theirs = [mujoco.mj_ray(model, data, hand.xpos, ray, groups, 1, -1, None) for ray in rays]
        shape = np.array([solid.round]), np.array([solid.half_m])
        assert camera.picture(joints, position, turn, *shape)[0] == pytest.approx(theirs, abs=1e-6)
        on_object += (np.array(theirs) < hand.xpos[2] - 0.001).sum()
    assert on_object > 20


def test_only_friction_holds_an_object(arm):
    assert run(arm, arm.prior, EACH_OBJECT).succeeded.all()
    greasy = [drawn | {"friction": 0.03, "load_kg": 1.0} for drawn in EACH_OBJECT]
    assert not run(arm, arm.prior, greasy).succeeded.any()


def test_the_base_policy_needs_its_camera(arm, base):
    policy, depth = PolicyRuntime(base), arm.contract.columns("depth_m")

    def blind(observation):
        bare = observation.copy()
        bare[:, depth] = observation[:, depth].max(axis=1, keepdims=True)
        return policy(bare)

    assert run(arm, policy, EACH_OBJECT * 4).succeeded.mean() >= 0.95
    assert run(arm, blind, EACH_OBJECT * 4).succeeded.mean() <= 0.5


def test_in_glare_the_base_policy_struggles_and_the_operator_helps(arm, base):
    glare = [drawn | {"depth_dropout": 0.2} for drawn in EACH_OBJECT * 4]
    alone = run(arm, PolicyRuntime(base), glare)
    helped = run(arm, PolicyRuntime(base), glare, operator=teaching.operator(arm))
    assert alone.succeeded.mean() <= 0.6 and helped.succeeded.mean() >= 0.8
    assert not all(log[OPERATOR].all() for log in helped.logs)


@pytest.fixture(scope="module")
def heavy(arm, base):
    (log,) = run(arm, PolicyRuntime(base), [{"load_kg": 1.1}]).logs
    clip = clip_at(Episode(episode(0).header, log), 2.4, arm.contract)
    return clip, fitting.fit(arm, clip)


def test_replay_weighs_the_object_in_a_clip(heavy):
    _, fit = heavy
    assert fit.explains and fit.conditions["load_kg"] == pytest.approx(1.1, abs=0.12)


def test_a_robot_that_cannot_fall_is_not_said_to_stay_up(arm, base, heavy):
    assert counterfactual(arm, *heavy, PolicyRuntime(base)) is None
    assert "no fall_limits" in why_unanswerable(arm, *heavy)


def test_refining_it_takes_one_back_end_for_each_object(arm, heavy, monkeypatch):
    start, made, physics = read_policy(teaching.base_policy(arm)), [], Backend.physics
    scenarios = [refinement.clip_scenario(arm, *heavy, 1.0)]
    monkeypatch.setattr(Backend, "physics", lambda *given: made.append(1) or physics(*given))
    settings = refinement.Refining(iterations=3, models=4, resumed_share=1)
    assert (refinement.refine(arm, start, scenarios, settings).weights != start.weights).any()
    assert 0 < len(made) <= len(OBJECTS)


def test_it_trains_privately_and_is_validated(arm, base, tmp_path):
    smaller = {"rounds": 2, "episodes": 2, "simulation": {"test_episodes": 2, "seed": 0}}
    result = simulate(read_run(RUN, smaller), tmp_path)
    assert (result.privacy.mode, result.privacy.epsilon) == ("distributed", 8)
    settings = ValidationSettings(
        episodes=2, edge_episodes=1, search_episodes=0, failures=0, animations=0
    )
    verdict = validation.validate(
        arm, result.policy.read_bytes(), base, settings=settings
    ).validation
    assert verdict.candidate_sha256 != verdict.current_sha256
    assert {"home", "glare", "heavy"} <= {comparison.name for comparison in verdict.comparisons}
    assert not verdict.passed  # two episodes prove nothing


@pytest.mark.full_size
def test_private_training_makes_it_better_at_its_sites(tmp_path):
    result = simulate(read_run(RUN, {"simulation": {"seed": 1}}), tmp_path)
    assert result.success.after >= result.success.before + 0.04
    assert result.success.flat_after >= 0.95


@pytest.mark.full_size
def test_its_base_policy_can_be_taught_again(arm, tmp_path, monkeypatch):
    brief = partial(teaching.imitate, passes=(6000, 4000), steps=1000)
    monkeypatch.setattr(teaching, "imitate", brief)
    teaching.teach(arm, tmp_path, 1, PpoConfig())
    assert [file.name for file in tmp_path.iterdir()] == ["base.onnx"]
    monkeypatch.setattr(arm, "sites", ())
    assert teaching.examine(arm, tmp_path, episodes=20)["base"]["home"] >= 0.8
