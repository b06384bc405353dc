import numpy as np
import pytest
import torch

from covey.core.episode import OPERATOR, Episode
from covey.core.onnx_file import from_onnx
from covey.core.runtime import PolicyRuntime
from covey.lab.field import draw_sites
from covey.simulation import ppo, replay, teaching
from covey.simulation.episodes import run_episodes
from covey.simulation.robot import BASE_FILE, TEACHER_FILE
from covey.simulation.validation import Trial
from covey.simulation.verdicts import Comparison, gates
from tests.support import clip_at, episode


@pytest.fixture(scope="module")
def base(quadruped):
    return (quadruped.policies / BASE_FILE).read_bytes()


@pytest.fixture(scope="module")
def operator(quadruped):
    return teaching.teleoperator(quadruped, (quadruped.policies / TEACHER_FILE).read_bytes())


def test_the_teleoperator_copes_everywhere_and_the_base_only_at_home(quadruped):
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


def fitted(quadruped, operator, conditions):
    (log,) = run_episodes(
        quadruped, operator, [conditions], np.random.default_rng(1), record=True
    ).logs
    return replay.fit(quadruped, clip_at(Episode(episode(0).header, log), 2, quadruped.contract))


@pytest.mark.parametrize(
    ("name", "value", "tolerance"),
    [("friction", 0.07, 0.015), ("load_kg", 9, 1), ("damping", 2.5, 0.2)],
)
def test_replay_recovers_the_conditions_of_a_clip(quadruped, operator, name, value, tolerance):
    fit = fitted(quadruped, operator, {name: value})
    assert fit.conditions[name] == pytest.approx(value, abs=tolerance)
    assert fit.explains


def test_a_cause_that_replay_does_not_model_is_not_explained_away(quadruped, operator):
    assert not fitted(quadruped, operator, {"roughness_m": 0.14}).explains


def test_a_policy_is_not_better_than_itself_and_meets_the_same_episodes(quadruped, base):
    validation = Trial(quadruped, base, [{"friction": 0.06}], seed=0, episodes=3).validate(base)
    assert {(each.won, each.lost) for each in validation.comparisons} == {(0, 0)}
    assert [gate.name for gate in validation.gates if not gate.passed] == ["Better over all sites"]
    assert validation.used_clips


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"home": (0, 2)}, ["No worse at home"]),
        ({"ice": (3, 0)}, ["Better over all sites"]),
        ({"mud": (0, 7)}, ["No site worse"]),
        ({"field": (1, 2)}, ["No worse in conditions fitted to clips"]),
    ],
)
def test_each_gate_can_fail_alone(changes, failed):
    tallies = {"home": (0, 0), "ice": (25, 0), "mud": (0, 0), "field": (0, 0)} | changes
    comparisons = [
        Comparison(
            name=name,
            group=name if name in ("home", "field") else "site",
            episodes=40,
            before=10,
            won=won,
            lost=lost,
        )
        for name, (won, lost) in tallies.items()
    ]
    assert [gate.name for gate in gates(comparisons) if not gate.passed] == failed


def test_gates_fail_without_evidence():
    assert [gate.passed for gate in gates([])] == [False] * 3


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
    legs = [int(each.conditions["weak_leg"]) for each in sites if each.kind == "weak-leg"]
    assert sorted(legs) == [0, 1, 2, 3]
