import tracemalloc
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from flwr.app import Error, Message

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose
from covey.core.system import plugins
from covey.lab import in_process
from covey.lab.grid import always_connected
from covey.privacy.dp.messages import Contribution
from covey.server.runs import execution
from covey.server.training.normaliser import NewModelSpec
from covey.server.training.optimiser import InitialModel
from tests.support import LINEAR, TRUTH, miss, toy_problem, toy_run, train

MODES, UNITS = ("distributed", "local", "central"), ("episode", "robot")
ROBUST = "krum", "median", "trimmed-mean"
RATES = {"fedsgd": 0.4, "fedadam": 0.05, "fedyogi": 0.05}
STRATEGIES = [*RATES, "fedavg", "fedavgm", "fedprox", *ROBUST]
FLOWER_SUMS = {
    "fedadagrad": {},
    "flower-fedadam": {},
    "flower-fedavg": {},
    "flower-fedavgm": {"server_momentum": 0.5},
    "flower-fedprox": {"proximal_mu": 1},
    "flower-fedyogi": {"eta": 0.05},
}
FLOWER_ROBUST = "bulyan", "fedmedian", "fedtrimmedavg", "flower-krum", "multikrum"


def kind(message):
    return message.content["covey"]["kind"]


def test_every_bundled_strategy_is_tested_here():
    assert set(plugins.installed("strategies")) - {"sign", "subspace"} == {
        *STRATEGIES,
        *FLOWER_SUMS,
        *FLOWER_ROBUST,
    }


@pytest.mark.parametrize("name", [*FLOWER_SUMS, *FLOWER_ROBUST])
def test_each_of_flowers_classes_learns_in_the_strictest_mode_that_it_can(name):
    strategy, privacy = {"name": name, **FLOWER_SUMS.get(name, {})}, {"epsilon": 1000}
    if name in FLOWER_ROBUST:
        with pytest.raises(InputError, match='a secure sum hides them; use mode = "local"'):
            toy_run(strategy=strategy)
        privacy["mode"] = "local"
    assert miss(train(toy_run(strategy=strategy, privacy=privacy, clipping={"norm": 0.3}))) < 0.65


@pytest.mark.parametrize(("name", "mode", "unit"), list(product(STRATEGIES, MODES, UNITS)))
def test_each_strategy_learns_in_each_mode_and_unit_or_is_refused(name, mode, unit):
    changes = {
        "strategy": {"name": name, "learning_rate": RATES.get(name, 1.0)},
        "privacy": {"epsilon": 1000, "mode": mode, "unit": unit},
        "clipping": {"norm": 0.3},
    }
    if name in ROBUST and mode != "local":
        with pytest.raises(InputError, match="looks at single robots' updates"):
            toy_run(**changes)
    else:
        assert miss(train(toy_run(**changes))) < 0.65


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"strategy": {"name": "fedavg"}, "clipping": {"per": "episode"}}, "lack the full noise"),
        ({"privacy": {"unit": "robot"}, "clipping": {"per": "episode"}}, "what a whole robot adds"),
        ({"strategy": {"name": "fedsgd", "local_steps": 2}}, "local_steps"),
        ({"strategy": {"name": "fedsgd", "lr": 2}}, "lr: Extra inputs"),
        ({"strategy": {"name": "os.system"}}, "not among the installed"),
        ({"task": {"name": "cloning", "inputs": ["action"]}}, "cannot be an input"),
        ({"simulation": {"hidden": [3]}}, "no effect without a dataset"),
        ({"privacy": True}, "privacy"),
        ({"privacy": {"sample_rate": 0.1}}, "privacy.sample_rate"),
    ],
)
def test_an_unsound_run_file_is_refused_when_it_is_read(changes, reason):
    with pytest.raises(InputError, match=reason):
        toy_run(**changes)


@pytest.mark.parametrize("per", ["episode", "update"])
def test_fedprox_takes_the_local_steps_of_its_paper(per):
    strategy = {"name": "fedprox", "local_steps": 3, "local_learning_rate": 0.2, "proximal": 1.5}
    run = toy_run(rounds=1, privacy=False, strategy=strategy, clipping={"per": per, "norm": 100})
    ends = []
    for shard in toy_problem(run).shards:
        seen, wanted = (
            np.vstack([e.channels[name] for e in shard]) for name in (OBSERVATION, ACTION)
        )
        seen, weights = np.column_stack([seen, np.ones(len(seen))]), np.zeros((2, 4))
        for _ in range(3):
            weights -= 0.2 * ((seen @ weights.T - wanted).T @ seen / len(seen) + 1.5 * weights)
        ends.append(np.append(weights[:, :3], weights[:, 3]))
    np.testing.assert_allclose(train(run).weights, np.mean(ends, axis=0), atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_the_noise_in_the_weights_is_what_the_plan_says(mode):
    strategy = {"name": "fedsgd", "learning_rate": 1}
    run = toy_run(rounds=1, privacy={"epsilon": 0.5, "mode": mode}, strategy=strategy)
    problem, wide = toy_problem(run), LINEAR.model_copy(update={"hidden": (3000,)})
    problem.start = InitialModel(model=wide, weights=np.zeros(wide.parameters))
    training = train(run, problem=problem)
    shares = {"distributed": 6 / 2, "local": 6, "central": 1}[mode]
    expected = training.spend.noise_multiplier * shares**0.5 / (6 * 4)
    assert training.weights.std() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("norm", "quantile"), [(0.02, 0.5), (5, 0.5), (5, 0.9)])
def test_adaptive_clipping_finds_the_quantile_from_either_side(norm, quantile):
    run = toy_run(
        rounds=60,
        episodes=10,
        privacy={"epsilon": 1000, "mode": "central"},
        strategy={"name": "fedsgd", "learning_rate": 1e-9},
        clipping={"norm": norm, "quantile": quantile, "rate": 0.7},
    )
    lengths = [
        np.linalg.norm(np.append(wanted.T @ seen, wanted.sum(axis=0)) / len(seen))
        for shard in toy_problem(run).shards
        for seen, wanted in ((e.channels[OBSERVATION], e.channels[ACTION]) for e in shard)
    ]
    found = np.mean([record.clip_norm for record in train(run).history[-10:]])
    assert found == pytest.approx(np.quantile(lengths, quantile), rel=0.1)


@pytest.mark.parametrize("unit", UNITS)
def test_robots_score_each_round_on_held_out_episodes(unit):
    run = toy_run(
        held_out=4,
        score_cap=1,
        strategy={"name": "fedsgd", "learning_rate": 0.4},
        privacy={"epsilon": 1000, "unit": unit},
        simulation={"robots": 24},
    )
    training = train(run)
    first, *_, last = training.history
    assert first.score == pytest.approx(
        np.square(TRUTH).sum() / 2, abs=0.03 + 3 * first.score_noise
    )
    assert last.score < 3 * last.score_noise + 0.01
    assert (len(training.history), training.spend.releases) == (9, 9)


def test_a_score_is_never_its_own_cap():
    strategy = {"name": "fedsgd", "learning_rate": 1e-9}
    first, *_, last = train(
        toy_run(held_out=4, score_cap=1e-3, privacy=False, strategy=strategy)
    ).history
    assert (first.score, first.capped) == (None, pytest.approx(1))
    assert (last.score, last.capped) == (pytest.approx(np.square(TRUTH).sum() / 2, rel=0.1), 0)


def test_a_score_that_noise_drowns_is_not_shown():
    assert {
        record.score for record in train(toy_run(held_out=1, privacy={"epsilon": 0.5})).history
    } == {None}


SPOILERS = {
    "nan": lambda values: values * np.nan,
    "infinite": lambda values: values + np.inf,
    "huge": lambda values: values * 1e30,
    "short": lambda values: values[:1],
    "square": lambda values: np.tile(values, (2, 1)),
    "integers": lambda values: values.astype("<u4"),
}


def exact_run():
    return toy_run(privacy=False, rounds=3, strategy={"name": "fedsgd", "learning_rate": 0.3})


def from_one_robot(change, at="Learn"):
    def tamper(request, reply):
        return (
            change(request, reply)
            if (kind(request), request.metadata.dst_node_id) == (at, 2)
            else [reply]
        )

    return tamper


@pytest.mark.parametrize("fault", [*SPOILERS, "error", "junk"])
def test_a_bad_update_counts_as_a_robot_that_dropped_out(fault):
    def spoil(request, reply):
        if fault == "error":
            return [Message(Error(0), reply_to=request)]
        if fault == "junk":
            return [Message(request.content, reply_to=request)]
        values = SPOILERS[fault](wire.decode(reply.content, [Contribution]).values)
        return [Message(wire.encode(Contribution(values=values)), reply_to=request)]

    spoiled, dropped = (
        train(exact_run(), from_one_robot(change)) for change in (spoil, lambda *_: [])
    )
    assert [record.robots for record in spoiled.history] == [5] * 3
    np.testing.assert_equal(spoiled.weights, dropped.weights)


def test_duplicate_and_late_replies_count_for_nothing():
    earlier = []

    def repeat(request, reply):
        earlier.append(reply)
        return [*earlier, reply]

    np.testing.assert_equal(
        train(exact_run(), from_one_robot(repeat)).weights, train(exact_run()).weights
    )


def test_a_fleet_with_only_zero_updates_changes_nothing():
    problem = toy_problem(run := toy_run(privacy=False, strategy={"name": "fedadam"}))
    problem.shards = [[] for _ in problem.shards]
    assert train(run, problem=problem).weights.tolist() == [0] * 8


@pytest.mark.parametrize("stage", ["Invitation", "Roster", "Learn", "Unmask"])
def test_a_third_may_drop_out_at_any_stage_and_more_may_not(stage):
    def dropping(robots):
        return lambda request, reply: (
            [reply] * (kind(request) != stage or request.metadata.dst_node_id >= 2 + robots)
        )

    run = toy_run(privacy={"epsilon": 1000}, strategy={"name": "fedsgd", "learning_rate": 0.4})
    assert miss(train(run, dropping(2))) < 0.3
    ending = "no round was completed" if stage in ("Learn", "Unmask") else "the cohort did not form"
    with pytest.raises(RefusedError, match=rf"{ending}: .*3 of 6 .* it takes 4"):
        train(run, dropping(3))


def test_real_robots_that_stay_silent_for_a_while_are_invited_until_they_answer(monkeypatch):
    def networked(*arguments):
        return replace(always_connected(*arguments), silence_lasts=False)

    def busy_at_first(request, reply):
        if kind(request) == "Invitation" and len(ignored) < 6 * 7:
            ignored.append(request)
            return []
        return [reply]

    ignored = []
    monkeypatch.setattr("covey.lab.simulate.simulation.always_connected", networked)
    run = toy_run(privacy={"epsilon": 1000}, strategy={"name": "fedsgd", "learning_rate": 0.4})
    assert miss(train(run, busy_at_first)) < 0.3


def garbled(faulty, tamper=None):
    strategy = {"name": "fedsgd", "learning_rate": 0.4}
    faults = {"robots": 10, "faulty": faulty, "fault": "garbage"}
    return train(
        toy_run(rounds=14, privacy={"epsilon": 1000}, strategy=strategy, simulation=faults), tamper
    )


def test_a_robot_that_sends_garbage_under_its_mask_is_left_out():
    training = garbled(1)
    assert [record.robots for record in training.history] == [0] + [8] * 13
    assert miss(training) < 0.3


def test_a_cohort_stops_spending_when_no_sum_can_be_made_sound():
    asked = set()
    with pytest.raises(RefusedError, match="longer than honest robots can make it"):
        garbled(
            4,
            lambda request, reply: [
                asked.add(request.content["covey"]["fields"] * (kind(request) == "Learn")) or reply
            ],
        )
    assert len(asked - {""}) == 6


def test_lost_messages_cost_no_robot_its_place_and_no_survey_the_run():
    problem = toy_problem(run := toy_run(rounds=12, simulation={"robots": 10, "dropouts": 0.15}))
    problem.start = NewModelSpec(inputs=3, outputs=2, hidden=(), regression=True, seed=0)
    lost = [True] * 6

    def lose_a_survey(request, reply):
        return [] if kind(request) == "JobRequest" and lost and lost.pop() else [reply]

    training = train(run, lose_a_survey, problem)
    assert (len(training.participants), training.spend.releases) == (10, 15)
    assert 0 < training.steps < 12


def test_a_robot_whose_logs_are_nan_does_not_spoil_the_secure_sum():
    strategy = {"name": "fedsgd", "learning_rate": 0.4}
    run = toy_run(
        privacy={"epsilon": 1000}, strategy=strategy, simulation={"faulty": 2, "fault": "nan"}
    )
    assert miss(train(run)) < 0.3


def test_the_median_withstands_robots_that_pull_the_mean_away():
    def missed(name):
        faults = {"robots": 7, "faulty": 2}
        return miss(
            train(toy_run(rounds=15, privacy=False, strategy={"name": name}, simulation=faults))
        )

    assert missed("median") < 0.1 < 0.4 < missed("fedavg")


def test_a_round_does_not_wait_for_stragglers():
    training = train(toy_run(simulation={"stragglers": 1 / 6, "straggler_s": 80_000}))
    assert {record.robots for record in training.history} == {5}
    assert (training.history[-1].time - training.history[0].time).total_seconds() < 8 * 30


def test_robots_that_charge_at_different_hours_train_in_cohorts_without_waiting_for_each_other():
    def run(**cohorts):
        shifts = {"robots": 12, "shifts": 2, "charging_hours": 3}
        strategy = {"name": "fedsgd", "learning_rate": 0.3}
        return train(
            toy_run(
                privacy={"epsilon": 1000}, strategy=strategy, simulation=shifts, cohorts=cohorts
            )
        )

    together, apart, buffered = run(), run(size=6), run(size=6, buffer=2)
    assert (together.steps, apart.steps, buffered.steps) == (8, 16, 8)
    assert max(map(miss, (together, apart, buffered))) < 0.3
    assert {record.robots for record in apart.history} == {6}
    assert apart.history[-1].time.day <= 2 < 8 < together.history[-1].time.day


def test_a_strategy_that_diverges_stops_the_run():
    with pytest.raises(RefusedError, match="check its learning rate"):
        train(toy_run(strategy={"name": "fedsgd", "learning_rate": 1e300}))


def test_no_round_is_kept_in_memory():
    def peak(rounds):
        problem, wide = (
            toy_problem(run := toy_run(rounds=rounds, episodes=1)),
            LINEAR.model_copy(update={"hidden": (5000,)}),
        )
        problem.start = InitialModel(model=wide, weights=np.zeros(wide.parameters))
        tracemalloc.start()
        train(run, problem=problem)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(20) < 1.5 * peak(2)


def test_replies_have_the_same_form_whatever_the_robots_hold():
    def forms(episodes):
        problem, seen = toy_problem(run := toy_run(rounds=2, held_out=1)), []
        problem.shards = [shard[:episodes] for shard in problem.shards]
        train(
            run,
            lambda _, reply: [seen.append((kind(reply), wire.size(reply.content))) or reply],
            problem,
        )
        return seen

    assert forms(0) == forms(2) == forms(5)


def test_a_robot_whose_owner_withdraws_is_asked_no_more(world, monkeypatch):
    first, asked = world.add_robots(6)[0], []

    def answer(content, answer=first.answer):
        asked.append(content["covey"]["kind"])
        if asked[-1] == "Learn":
            world.withdraw(first, Purpose.TRAIN)
        return answer(content)

    monkeypatch.setattr(first, "answer", answer)
    run = execution.submit(world.fleet, toy_run(rounds=3, privacy={"mode": "local"}))
    _, training = in_process.train(world.fleet, world.robots, run)
    assert ([record.robots for record in training.history], asked.count("Learn")) == (
        [6, 5, 5, 5],
        1,
    )
    assert world.fleet.verify_ledger().kinds["training.joined"] == 6
