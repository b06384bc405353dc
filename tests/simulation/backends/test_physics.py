import numpy as np
import pytest
import torch

from covey.core.episode import OPERATOR
from covey.core.model.onnx_file import from_onnx
from covey.core.runtime import PolicyRuntime
from covey.lab.field import draw_sites
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.robot import BASE_FILE, TEACHER_FILE
from covey.simulation.training import ppo, teaching


@pytest.fixture(scope="module")
def base(quadruped):
    return (quadruped.policies / BASE_FILE).read_bytes()


@pytest.fixture(scope="module")
def operator(quadruped):
    return teaching.teleoperator(quadruped, (quadruped.policies / TEACHER_FILE).read_bytes())


def test_the_teleoperator_copes_everywhere_and_the_base_only_in_the_nominal_scenario(quadruped):
    scores = teaching.examine(quadruped, quadruped.policies, episodes=8)
    assert np.mean(list(scores["teleoperator"].values())) > 0.95
    assert scores["base"]["flat"] == 1
    assert scores["base"]["ice"] + scores["base"]["pushes"] < 1


def test_the_operator_steps_in_only_where_the_robot_struggles(quadruped, base, operator):
    sites, rng = [{}, {"friction": 0.05}], np.random.default_rng(0)
    logs = run_episodes(
        quadruped, PolicyRuntime(base), sites, rng, operator=operator, record=True
    ).logs
    assert [log[OPERATOR].any() for log in logs] == [False, True]


def test_a_policy_that_gives_nan_falls(quadruped):
    def broken(seen):
        return np.full((len(seen), 12), np.nan)

    assert run_episodes(quadruped, broken, [{}], np.random.default_rng(0)).fell.all()


def test_advantages_stop_at_a_fall_and_keep_the_value_at_a_time_out():
    config = ppo.PpoConfig(discount=0.5, trace_decay=1.0)
    rewards, values = torch.ones(2, 3), torch.tensor([[2.0] * 3, [4.0] * 3, [8.0] * 3])
    falls, time_outs = torch.zeros(2, 2, 3)
    falls[0, 1] = time_outs[0, 2] = 1
    assert ppo.advantages(rewards, values, falls, time_outs, config)[0].tolist() == [1.5, -1, 0]


@pytest.mark.full_size
def test_a_short_training_from_scratch_learns_to_walk(quadruped, tmp_path):
    teaching.teach(quadruped, tmp_path, 3, ppo.PpoConfig(iterations=40))
    assert from_onnx((tmp_path / BASE_FILE).read_bytes()).contract == quadruped.contract
    assert teaching.examine(quadruped, tmp_path, episodes=10)["base"]["flat"] >= 0.8


def test_a_fleets_sites_of_one_kind_cover_its_range(quadruped):
    sites = draw_sites(quadruped, 28, np.random.default_rng(0))
    legs = [int(site.conditions["weak_leg"]) for site in sites if site.kind == "weak-leg"]
    assert sorted(legs) == [0, 1, 2, 3]
