import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest, multinomial

from covey.simulation.evidence import gates, intervals, runs
from covey.simulation.evidence.runs import Runs, ScenarioResult
from covey.simulation.evidence.settings import ValidationSettings

GROUPS = {"flat": "home", "ice": "site", "mud": "site", "delay": "edge", "clips": "field"}


def result(name, *, episodes=100, won=0, lost=0, neither=10, **after):
    """The candidate's other values are the current policy's, or as given."""
    counts = won, lost, neither, episodes - won - lost - neither

    def of(pattern, **changes):
        succeeded = np.repeat(pattern, counts)
        usual = {"steps": 9, "not_finite": False, "saturation": 0}
        usual |= {"power_w": 80, "jerk": 0.1, "torque_nm": 7}
        fields = usual | {"succeeded": succeeded, "fell": ~succeeded, "intervened": ~succeeded}
        fields |= changes
        return Runs(**{key: np.resize(value, episodes).tolist() for key, value in fields.items()})

    return ScenarioResult(
        name=name,
        group=GROUPS.get(name, "required"),
        conditions=({},) * episodes,
        before=of([False, True, False, True]),
        after=of([True, False, False, True], **after),
    )


def failed(changes, **settings):
    usual = {name: {} for name in GROUPS} | {"ice": {"won": 30}, "clips": {"won": 9}}
    results = [result(name, **its) for name, its in (usual | changes).items() if its is not None]
    limits = ValidationSettings(**settings)
    every = *gates.judge(results, limits), *gates.edges(results, limits)
    return [gate.name for gate in (*every, gates.saturation(results, limits)) if not gate.passed]


@pytest.mark.parametrize(
    ("changes", "gate"),
    [
        ({"flat": {"lost": 4}}, "No worse at home"),
        ({"flat": {"episodes": 20}}, "No worse at home"),
        ({"mud": {"lost": 6}}, "No site worse"),
        ({"mud": {"won": 14, "lost": 20}}, "No site worse"),
        ({"delay": {"lost": 5}}, "No worse in edge cases"),
        ({"delay": None}, "No worse in edge cases"),
        ({"delay": {"not_finite": [True] + [False] * 99}}, "No NaN"),
        ({"clips": {"won": 4}}, "Better in conditions fitted to clips"),
        ({"clips": {"neither": 0, "lost": 6}}, "No worse in conditions fitted to clips"),
        ({"clips": {"neither": 0}, "ice": {"won": 4}}, "Better over all sites"),
        ({"clips": None, "ice": {"won": 4}}, "Better over all sites"),
        ({"mud": {"intervened": [True, False]}}, "Risk budget"),
        ({"mud": {"power_w": 125}}, "Energy"),
        ({"flat": {"jerk": 0.13}}, "Smoothness"),
        ({"flat": {"torque_nm": 8.4}}, "Torque"),
        ({"flat": {"saturation": 0.1}}, "Time at the torque limit"),
        ({"doorstep": {"neither": 1}}, "Required scenarios"),
    ],
)
def test_each_gate_can_fail_alone(changes, gate):
    assert failed(changes) == [gate]


def test_a_better_policy_passes_even_if_only_the_field_shows_it():
    assert failed({}) == failed({"ice": {}}) == failed({"doorstep": {"neither": 0}}) == []


def test_a_policy_need_not_improve_if_the_settings_say_so():
    assert failed({"ice": {}, "clips": {}}, must_improve=False) == []


def test_a_limit_of_ones_own_takes_the_place_of_the_comparison():
    hungry = {"mud": {"power_w": 125, "intervened": [True, False]}}
    assert failed(hungry, power_w=130, interventions_per_100={"mud": 60}) == []
    assert failed(hungry, power_w=100, interventions_per_100={"mud": 55}) == [
        "Risk budget",
        "Energy",
    ]


def test_no_gate_passes_without_evidence():
    limits = ValidationSettings()
    every = *gates.judge([], limits), *gates.edges([], limits), gates.saturation([], limits)
    assert [gate.passed for gate in every] == [False] * 9


@pytest.mark.parametrize(("winning", "losing"), [(0.0, 0.08), (0.1, 0.25), (0.02, 0.12)])
def test_a_loss_as_large_as_the_margin_is_ruled_out_about_one_time_in_twenty(winning, losing):
    chances = winning, losing, 1 - winning - losing
    wrongly = sum(
        multinomial.pmf([won, lost, 60 - won - lost], 60, chances)
        for won in range(20)
        for lost in range(30)
        if intervals.paired_difference(won, lost, 60).low > winning - losing
    )
    assert 0.025 < wrongly < 0.06


@given(*[st.integers(0, 40)] * 3)
def test_an_interval_holds_its_estimate_and_mirrors_when_the_policies_swap(won, lost, ties):
    estimate, low, high = intervals.paired_difference(won, lost, won + lost + ties)
    assert -1 <= low <= estimate <= high <= 1
    assert low < high
    assert intervals.paired_difference(lost, won, won + lost + ties).low == -high


@pytest.mark.parametrize("count", [0, 7, 20])
def test_the_interval_of_a_share_is_scipys(count):
    expected = binomtest(count, 20).proportion_ci(0.9)
    assert intervals.share(count, 20)[1:] == pytest.approx(tuple(expected))


def test_the_rank_of_the_timings_bounds_their_95th_percentile():
    assert binom.cdf(runs._RANK - 1, runs._TIMED, 0.95) >= 0.95
