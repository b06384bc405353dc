import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, Episode
from covey.core.model.mlp import Mlp
from covey.core.model.onnx_file import read_policy
from covey.simulation.backends.choice import MUJOCO
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.replay import fitting
from covey.simulation.training import refinement, teaching
from covey.simulation.training.refinement import ClipCurriculum, Refining
from tests.support import clip_at, episode


@pytest.fixture(scope="module")
def base(quadruped):
    return read_policy(teaching.base_policy(quadruped))


@pytest.fixture(scope="module")
def icy(quadruped, base):
    """A clip in which the operator rescues the base policy on ice, and its fit."""
    act, rng = Mlp(base.architecture, base.weights).act, np.random.default_rng(0)
    operator, ice = teaching.operator(quadruped), [{"friction": 0.06}]
    logs = run_episodes(quadruped, act, ice, rng, repeats=6, operator=operator, record=True).logs
    log = max(logs, key=lambda channels: channels[OPERATOR][:100].sum())
    clip = clip_at(Episode(episode(0).header, log), 1.0, quadruped.contract)
    return clip, fitting.fit(quadruped, clip)


@pytest.fixture(scope="module")
def scenario(quadruped, icy):
    return refinement.clip_scenario(quadruped, *icy, 1.0)


def placed_curriculum(robot, scenarios, **settings):
    curriculum = ClipCurriculum(
        robot,
        scenarios,
        Refining(models=10, **settings),
        None,
        MUJOCO,
    )
    for model in range(10):
        curriculum.place(4 * model + np.arange(4), (model + 0.5) / 10, 0)
    return curriculum


def test_a_clip_scenario_has_only_the_operators_steps_and_determined_conditions(quadruped, icy):
    clip, fit = icy
    found = refinement.clip_scenario(
        quadruped, clip, fit.model_copy(update={"undetermined": ("damping",)}), 1
    )
    theirs = clip.channels[OPERATOR][:, 0] > 0
    assert 0 < theirs.sum() < len(theirs)
    np.testing.assert_array_equal(found.corrections[1], clip.channels[ACTION][theirs])
    assert "damping" not in found.conditions
    assert found.conditions["friction"] < 0.15
    blind = replace(clip, channels={k: v for k, v in clip.channels.items() if k != OBSERVATION})
    found = refinement.clip_scenario(quadruped, blind, fit, 1)
    assert len(found.corrections[0]) == len(found.starts[0]) == 0


def test_widening_surrounds_a_fit_and_keeps_within_the_bounds(quadruped):
    rng = np.random.default_rng(0)
    drawn = [refinement.widened(quadruped, {"damping": 3.5}, 0.3, rng) for _ in range(200)]
    damping, friction = (np.array([it[name] for it in drawn]) for name in ("damping", "friction"))
    assert 2.45 <= damping.min() < 2.6
    assert damping.max() == next(
        parameter.high for parameter in quadruped.fitted if parameter.name == "damping"
    )
    assert 0.6 <= friction.min() < friction.max() <= 1


def test_the_nominal_scenario_stays_and_weighty_clips_are_oversampled(quadruped, scenario):
    curriculum = placed_curriculum(
        quadruped, [replace(scenario, weight=1e-6), scenario], home_share=0.3
    )
    assert curriculum.scenario_of.tolist() == [-1] * 12 + [1] * 28


def test_episodes_resume_from_the_clips_states_and_end_sooner(quadruped, scenario):
    curriculum = placed_curriculum(quadruped, [scenario], resumed_share=1)
    curriculum.restart(np.arange(40))
    moving = np.abs(curriculum.world.joints().velocity).max(axis=1) > 0
    curriculum.world.steps += 100
    assert (
        moving.tolist() == curriculum.timed_out().tolist() == (curriculum.scenario_of >= 0).tolist()
    )


def test_recovering_earns_what_beginning_to_struggle_costs(quadruped, scenario, monkeypatch):
    curriculum = placed_curriculum(quadruped, [scenario], recovery_bonus=2)
    struggling = iter(
        np.tile(pattern, 10) for pattern in ([True, True, False, False], [True, False] * 2)
    )
    monkeypatch.setattr(curriculum.world, "struggling", lambda: next(struggling))
    rewards = curriculum.step(curriculum.world.observe(), np.zeros((40, 12)))
    assert (rewards - curriculum.world.reward())[:4] == pytest.approx([0, 2, -2, 0])


def test_refinement_follows_the_labels_repeats_itself_and_never_reads_the_sites(
    quadruped, base, scenario
):
    robot = copy.copy(quadruped)
    robot.sites = robot.curriculum = None

    def refined(teleoperator=None, **changes):
        settings = Refining(**{"iterations": 4, "models": 3, "corrections": 0} | changes)
        return refinement.refine(robot, base, [scenario], settings, teleoperator=teleoperator)

    def miss(policy, actions):
        with torch.no_grad():
            found = Mlp(policy.architecture, policy.weights).act(scenario.corrections[0])
        return np.square(found - actions).mean()

    plain, actions = refined(), scenario.corrections[1]
    np.testing.assert_array_equal(refined().weights, plain.weights)
    assert miss(refined(corrections=10), actions) < 0.9 * miss(plain, actions)
    settings = Refining(iterations=4, models=3, corrections=0, teleoperator=10)
    told = refinement.refine(
        robot, base, [scenario], settings, teleoperator=lambda seen: np.ones((len(seen), 12))
    )
    assert miss(told, 1) < miss(plain, 1)


@pytest.mark.full_size
def test_one_clip_from_ice_teaches_the_base_policy_to_walk_there(quadruped, base, scenario):
    refined = refinement.refine(quadruped, base, [scenario], Refining())

    def successes(policy, friction):
        act, rng = Mlp(policy.architecture, policy.weights).act, np.random.default_rng(1)
        return run_episodes(
            quadruped, act, [{"friction": friction}], rng, repeats=24
        ).succeeded.sum()

    assert successes(refined, 0.06) >= successes(base, 0.06) + 8
    assert successes(refined, 0.8) == 24
