import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.robot import Robot
from covey.client.settings.floor import Floor
from covey.client.training.contributor import contribute, job_of
from covey.client.training.local_update import LocalUpdate
from covey.core.episode import ACTION, OBSERVATION
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.privacy.dp.accounting import epsilon_for
from covey.privacy.dp.layout import STATISTICS
from covey.privacy.dp.messages import (
    Accepted,
    Contribution,
    Declined,
    JobRequest,
    SessionInvitation,
    TrainingRequest,
)
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.messages import MemberKeys
from tests.support import LINEAR, TRUTH, demonstration, episode

LOCAL = {"epsilon": 8, "mode": "local"}


def invitation(**changes):
    fields = {"task": {"name": "corrections"}, "guarantee": LOCAL, "cohort": 12, "episodes": 3}
    return SessionInvitation(
        session=os.urandom(32), plan=Plan(**(fields | {"rounds": 2} | changes))
    )


def learn(invited, index=0, **changes):
    fields = {"model": LINEAR, "weights": 0 * TRUTH, "train": True, "clip_norm": 0.01}
    return TrainingRequest(session=invited.session, index=index, score_cap=1, **(fields | changes))


def ask(robot, request):
    return wire.decode(
        robot.answer(wire.encode(request)), [Accepted, MemberKeys, Contribution, Declined]
    )


def run_through(robot, invited):
    assert ask(robot, invited) == Accepted()
    for index in range(invited.plan.rounds):
        assert isinstance(ask(robot, learn(invited, index)), Contribution)


def spent(robot):
    costs = robot.session.budget.account().episodes
    return [round(epsilon_for(costs.get(log.id, 0), 1e-5), 2) for log in robot.episodes.logs()]


@pytest.fixture
def robot(world):
    (robot,) = world.add_robots(1)
    robot.episodes.record(episode(0), episode(1), episode(2), episode(3, takeover=None))
    return robot


def test_the_newest_episodes_are_charged_corrected_or_not_and_then_retire(robot):
    run_through(robot, invitation())
    assert spent(robot) == [0, 8, 8, 8]
    run_through(robot, invitation())
    assert spent(robot) == [8, 8, 8, 8]


def test_budgets_add_up_across_aborted_runs_and_restarts(world, robot):
    for _ in range(2):
        invited = invitation(guarantee=LOCAL | {"epsilon": 4}, episodes=4)
        robot = Robot(robot.directory.path, world.clock)
        ask(robot, invited), ask(robot, learn(invited))
    assert spent(robot) == [4] * 4  # two halves of a run


def test_importing_a_log_again_does_not_renew_its_budget(robot):
    run_through(robot, invitation(episodes=4))
    robot.episodes.erase(Period(), "a")
    robot.episodes.record(episode(0), episode(0))
    assert spent(robot) == [8]
    assert robot.session.budget.affordable(invitation().plan, [episode(0).id]) == []


def test_the_charge_is_on_disk_even_if_the_robot_dies_before_it_answers(robot, monkeypatch):
    ask(robot, invited := invitation(rounds=1))
    monkeypatch.setattr(LocalUpdate, "learn", lambda self, query: 1 / 0)
    assert ask(robot, learn(invited)) == Declined(reason="failed")
    assert spent(robot) == [0, 8, 8, 8]


def test_a_robot_answers_no_sum_twice_and_none_past_its_plan(robot):
    ask(robot, invited := invitation())
    answers = [ask(robot, learn(invited, index)) for index in (0, 0, 2)]
    assert [type(answer) for answer in answers] == [Contribution, Declined, Declined]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_a_robot_that_lost_its_budget_does_not_train(robot, damage):
    damage(robot.directory.budget)
    assert ask(robot, invitation()) == Declined(reason="budget lost")


@pytest.mark.parametrize(
    "plan",
    [
        {"guarantee": None},
        {"guarantee": {"epsilon": 8.1}},
        {"guarantee": {"epsilon": 1, "delta": 1e-2}},
        {"guarantee": {"epsilon": 8, "mode": "central"}},
        {"guarantee": {"epsilon": 8, "colluders": 1}},
        {"guarantee": {"epsilon": 8}, "cohort": 9},
        {"guarantee": {"epsilon": 8, "unit": "robot"}, "clip": "update"},
    ],
)
def test_a_plan_below_the_floor_is_declined(robot, plan):
    assert isinstance(ask(robot, invitation(guarantee={"epsilon": 8})), MemberKeys)
    assert ask(robot, invitation(**plan)) == Declined(reason="below its floor")


def test_a_robot_level_budget_is_spent_once_whatever_new_episodes_come(world):
    robot = world.add_robot(*Purpose, floor=Floor(unit="robot"))
    plan = {"guarantee": LOCAL | {"unit": "robot"}, "clip": "update"}
    assert ask(robot, invitation()) == Declined(reason="below its floor")
    run_through(robot, invitation(**plan))
    robot.episodes.record(episode(9))
    assert ask(robot, invitation(**plan)) == Declined(reason="below its floor")


def test_withdrawal_ends_a_session(world, robot):
    ask(robot, invited := invitation())
    world.withdraw(robot, Purpose.TRAIN)
    world.sync()
    assert isinstance(ask(robot, learn(invited)), Declined)


def learner(invited, training, held_out=()):
    readers = [[lambda member=member: member for member in group] for group in (training, held_out)]
    return LocalUpdate(invited, *readers, Keystream(bytes(32)))


def test_a_robot_with_nothing_to_learn_sends_the_full_noise():
    invited, wide = invitation(), LINEAR.model_copy(update={"hidden": (2000,)})
    query = learn(invited, model=wide, weights=np.zeros(wide.parameters))
    assert learner(invited, []).learn(query).std() == pytest.approx(
        invited.plan.noise_multiplier, 0.03
    )


def test_the_update_is_the_sum_of_each_episodes_clipped_gradient():
    episodes, invited = [episode(n, steps=20) for n in range(3)], invitation(guarantee=None)
    expected = 0
    for recorded in episodes:
        seen, wanted = recorded.channels[OBSERVATION], recorded.channels[ACTION]
        descent = np.append(wanted.T @ seen, wanted.sum(axis=0)) / 20
        expected += descent / np.linalg.norm(descent)
    update = learner(invited, episodes).learn(learn(invited))[:-STATISTICS]
    np.testing.assert_allclose(update, expected, atol=1e-5)


@given(
    st.sampled_from([("episode", "episode", 1), ("episode", "update", 3), ("robot", "update", 3)]),
    st.sampled_from([None, 0.2]),
    st.sampled_from([1, -1, 1e3, -1e30, np.nan]),
    st.integers(0, 3),
    st.sampled_from(["learn", "score", "magnitudes", "mean", "spread"]),
)
def test_one_unit_moves_a_release_by_at_most_one(form, quantile, factor, odd, question):
    """Central mode leaves the noise out. The last of the four episodes is held out."""
    unit, clip, steps = form
    invited = invitation(
        guarantee={"epsilon": 8, "mode": "central", "unit": unit},
        clip=clip,
        clip_quantile=quantile,
        local={"steps": steps, "learning_rate": 0.1},
        held_out=1,
        counts_rows=odd % 2,
    )
    query = learn(invited, train=question == "learn")
    if question not in ("learn", "score"):
        job = {"name": "survey", "task": {"name": "corrections"}, "inputs": 3}
        query = JobRequest(
            session=invited.session,
            index=0,
            job=job | {"examples": 64, "episodes": 3},
            query={"statistic": question, "centre": [0, 0, 0], "radius": 0.01},
            held_out=odd == 3,
        )

    def release(episodes):
        if isinstance(query, TrainingRequest):
            return learner(invited, episodes[:3], episodes[3:]).learn(query)
        readers = [lambda one=one: one for one in (episodes[3:] if odd == 3 else episodes[:3])]
        return contribute(job_of(query, invited.plan), query, invited.plan, readers, Keystream())

    episodes = [episode(n) for n in range(4)]
    channels = episodes[odd].channels
    episodes[odd] = replace(episodes[odd], channels=channels | {ACTION: factor * channels[ACTION]})
    zeroed = [unit == "robot" or at == odd for at in range(4)]
    neighbour = [
        episode(0, takeover=None) if z else recorded
        for z, recorded in zip(zeroed, episodes, strict=True)
    ]
    assert np.linalg.norm(release(episodes) - release(neighbour)) <= 1 + 1e-6


def test_an_episode_that_breaks_the_task_counts_as_empty():
    invited, broken = invitation(guarantee=None), replace(episode(1), channels={})
    with_it, without = (
        learner(invited, episodes) for episodes in ([episode(0), broken], [episode(0)])
    )
    np.testing.assert_equal(with_it.learn(learn(invited)), without.learn(learn(invited)))


def test_a_job_cannot_run_under_the_consent_of_another_purpose(robot):
    ask(robot, invited := invitation(rounds=0, surveys=1, task=None))
    job = {"name": "statistic", "statistic": "count", "control_hz": 10}
    request = JobRequest(session=invited.session, index=0, job=job, query={})
    assert (ask(robot, request), spent(robot)) == (Declined(reason="refused"), [0] * 4)
    with pytest.raises(ValueError, match="the purpose train"):
        invitation(purpose="statistics")


def test_public_facts_pick_the_episodes_and_private_ones_only_zero_them(robot):
    shown = [demonstration(4, task="Pick"), demonstration(5, task="pour"), episode(6)]
    robot.episodes.record(*shown)
    run_through(robot, invitation(filter={"kinds": ["demonstration"], "tasks": ["pick"]}))
    assert spent(robot) == [0, 0, 0, 0, 8, 0, 0]
    run_through(robot, invitation(filter={"kinds": ["takeover"], "succeeded": False}))
    assert spent(robot) == [0, 0, 8, 8, 8, 0, 8]

    helped, alone = episode(0), episode(1, takeover=None)
    cloning = {"guarantee": None, "task": {"name": "cloning"}}
    both, one = invitation(**cloning, filter={"kinds": ["takeover"]}), invitation(**cloning)
    np.testing.assert_equal(
        learner(both, [helped, alone]).learn(learn(both)), learner(one, [helped]).learn(learn(one))
    )
