from collections import Counter
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from benchmarks.rollout import FIRST_SEED
from covey.core.protocol.health import ShadowReport
from covey.lab.rollouts import SITES, FleetModel, simulate
from covey.server.settings.rollout import Rules, Stage
from covey.server.staging.canary_selection import CanaryCandidate, pick
from covey.server.staging.interim_analysis import (
    StageEvidence,
    Tally,
    analyse_shadow,
    analyse_stage,
    chance,
)
from covey.server.staging.judge import Situation, Verdict, Waiver, judge

RULES = Rules()


def tally(rates, episodes, days=1, falls=0.0, **more):
    ones = np.ones(len(rates))
    episodes = episodes * ones
    successes = np.round(np.array(rates) * episodes)
    return Tally(
        days=days * ones,
        episodes=episodes,
        successes=successes,
        falls=np.round(falls * episodes),
        **more,
    )


def evidence(tried, controls=(0.85,) * 30, past=0.85, episodes=30, was=None, **now):
    count = len(tried) + len(controls)
    before = tally(past * np.ones(count), 420, 14, **was or {})
    return StageEvidence(
        before, tally([*tried, *controls], episodes, **now), np.arange(count) < len(tried)
    )


def verdict(seen, stage=Stage.CANARY, **changes):
    finding = analyse_stage(RULES, stage, seen, 1)
    now = Situation(stage=stage, elapsed=timedelta(days=1), finding=finding, analyses=1)
    return judge(RULES, replace(now, **changes)).verdict


@pytest.mark.full_size
def test_the_four_limits_hold_over_1000_rollouts_each():
    seeds = range(FIRST_SEED, FIRST_SEED + 1000)
    equal, worse, far_worse = (simulate(FleetModel(), loss, seeds) for loss in (0, 0.1, 0.3))
    assert equal.rolled_back <= 0.05
    assert equal.production_in_a_week >= 0.90
    assert worse.production <= 0.01
    assert far_worse.passed_canary <= 0.01


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (evidence([0.85, 0.85]), Verdict.PROMOTE),
        (evidence([1, 1], [1] * 30, past=1), Verdict.PROMOTE),
        (evidence([0.3, 0.4]), Verdict.ROLL_BACK),
        (evidence([0.6, 0.6], [0.6] * 30, episodes=200), Verdict.PROMOTE),  # a bad day for all
        (evidence([0.8, 0.8], [0.99] * 30, episodes=200), Verdict.ROLL_BACK),  # and a good one
        (evidence([1, 1], episodes=1), Verdict.WAIT),
        (evidence([0.85, 0.85], [], episodes=10_000), Verdict.WAIT),
        (evidence([0, 0], []), Verdict.ROLL_BACK),
        (evidence([0, 0], [0] * 30, past=0), Verdict.WAIT),  # they could show no loss
        (
            evidence([0.85, 0.85], falls=np.r_[0.15, 0.15, [0] * 30], episodes=200),
            Verdict.ROLL_BACK,
        ),
    ],
)
def test_a_canary_is_judged_beside_its_controls(seen, expected):
    assert verdict(seen) is expected


def test_a_million_episodes_do_not_make_two_robots_a_fleet():
    assert verdict(evidence([0.85] * 2, episodes=10**6), Stage.BETA) is Verdict.WAIT
    assert verdict(evidence([0.85] * 20, episodes=300), Stage.BETA) is Verdict.PROMOTE


def test_seven_of_ten_robots_that_take_a_hundred_times_the_energy_do_not_pass():
    """Spinnaker #6278."""
    usual = np.full(40, 50.0)
    for factor, expected in (100, Verdict.WAIT), (1.05, Verdict.PROMOTE):
        energy_j = usual * np.r_[[factor] * 7, [1] * 33]
        seen = evidence([0.85] * 10, episodes=300, was={"energy_j": usual}, energy_j=energy_j)
        assert verdict(seen, Stage.BETA) is expected


def test_one_ruined_robot_does_not_hide_in_the_mean():
    finding = analyse_stage(RULES, Stage.BETA, evidence([0.1] + [0.9] * 59, episodes=200), 1)
    assert (finding.no_worse, finding.concerns) == (
        True,
        ("1 of the robots lost more than 30 points",),
    )


def test_a_known_kind_of_failure_that_grows_is_a_concern():
    was, now = {"failures": {"near_fall": np.full(32, 4)}}, {"near_fall": np.r_[15, 15, [0] * 30]}
    (concern,) = analyse_stage(
        RULES, Stage.CANARY, evidence([0.85] * 2, was=was, failures=now), 1
    ).concerns
    assert concern.startswith("more episodes with near_fall")


def test_a_robot_with_no_past_is_held_to_the_fleets():
    before = tally([0.85] * 32, np.r_[0, 0, [420] * 30], np.r_[0, 0, [14] * 30])
    finding = analyse_stage(RULES, Stage.CANARY, replace(evidence([0.2, 0.2]), before=before), 1)
    assert finding.worse
    assert "2 with no past" in finding.summary


def test_a_waiver_does_not_cover_a_loss_that_looks_too_great():
    waived = frozenset([Waiver.EVIDENCE])
    assert verdict(evidence([1, 1], episodes=2), waived=waived) is Verdict.PROMOTE
    assert verdict(evidence([0.5, 0.5], episodes=2), waived=waived) is Verdict.WAIT


def test_the_days_that_are_still_needed_are_enough():
    needed = analyse_stage(RULES, Stage.BETA, evidence([0.83] * 10), 1).days_needed
    later = [evidence([0.83] * 10, episodes=30 * days, days=days) for days in (1, 2 + needed)]
    assert [
        analyse_stage(RULES, Stage.BETA, stage_evidence, 1).no_worse for stage_evidence in later
    ] == [
        False,
        True,
    ]


def test_the_power_analysis_tells_fleets_that_pass_from_those_that_do_not():
    rng = np.random.default_rng(0)
    for robots, beta in (12, 2), (100, 10):
        past = tally(np.clip(rng.normal(0.85, 0.07, robots), 0, 1), 420, 14)
        foretold = chance(RULES, Stage.BETA, past, np.arange(robots) < beta, 7)
        seen = simulate(FleetModel(sites=SITES[robots]), 0, range(60)).production
        assert foretold == pytest.approx(seen, abs=0.25)


def test_a_shadow_with_a_fault_is_worse_and_one_that_disagrees_may_be_a_concern():
    one = ShadowReport(policy_sha256="0" * 64, episodes=2, steps=10, agreed=4)
    strict = Rules.model_validate({"shadow": {"agreement": 0.5}})
    assert analyse_shadow(RULES, [one, one.model_copy(update={"faults": 1})]).worse
    assert [len(analyse_shadow(rules, [one]).concerns) for rules in (RULES, strict)] == [0, 1]


_DAYS = st.tuples(st.sampled_from([0, 1, 2, 30, 10**9]), st.sampled_from([0, 0.01, 0.5, 1]))


@given(st.lists(st.tuples(_DAYS, _DAYS, st.booleans()), max_size=6), st.integers(1, 30))
def test_any_reports_give_a_finding_and_none_passes_without_controls(robots, number):
    def side(at):
        episodes, rates = (
            np.array([robot[at][n] for robot in robots], dtype=float) for n in (0, 1)
        )
        whole = tally(rates, episodes, episodes > 0, energy_j=episodes)
        failed = whole.episodes - whole.successes
        return replace(whole, falls=failed, failures={"fall": failed})

    seen = StageEvidence(side(0), side(1), np.array([robot[2] for robot in robots], dtype=bool))
    with np.errstate(divide="raise", invalid="raise"):
        finding = analyse_stage(RULES, Stage.BETA, seen, number)
        assert 0 <= chance(RULES, Stage.BETA, seen.before, seen.trying, number) <= 1
    assert not finding.no_worse or (finding.controls >= 2 and not finding.worse)


def fleet():
    sites = np.repeat(np.arange(10), SITES[100])
    return [
        CanaryCandidate(f"{at}", f"{site}", at * 37 % 100 / 100) for at, site in enumerate(sites)
    ]


def test_canaries_are_typical_and_beta_spreads_over_the_sites():
    robots, lots = {candidate.name: candidate for candidate in fleet()}, set()
    for lot in "abcde":
        canaries = pick(RULES, Stage.CANARY, fleet(), 100, lot)
        beta = pick(RULES, Stage.BETA, fleet(), 100, lot, canaries)
        assert all(0.24 < robots[name].success < 0.76 for name in canaries)
        assert {*canaries} < {*beta}
        assert len({robots[name].site for name in beta}) == len(beta) == 10
        lots.add(tuple(canaries))
    assert len(lots) > 1


def test_sites_can_go_first_or_be_spared_and_half_of_the_robots_stay_controls():
    rules = {"canary": {"sites": ["9"]}, "beta": {"share": 0.5}, "spared_sites": ["0"]}
    rules, sites = (
        Rules.model_validate(rules),
        {candidate.name: candidate.site for candidate in fleet()},
    )
    assert [sites[name] for name in pick(rules, Stage.CANARY, fleet(), 100, "")] == ["9", "9"]
    beta = Counter(sites[name] for name in pick(rules, Stage.BETA, fleet(), 1000, ""))
    assert (beta.total(), beta["0"], beta["1"], beta["9"]) == (50, 0, 11, 2)
    with pytest.raises(ValidationError, match="choose one"):
        Rules.model_validate({"canary": {"sites": ["0"]}, "spared_sites": ["0"]})
