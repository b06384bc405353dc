import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from scipy.stats import kstest

from covey.core.errors import InputError
from covey.privacy.dp.accounting import affordable_cost, epsilon_for
from covey.privacy.dp.clipping import clipped_sum
from covey.privacy.dp.noise import from_words, grid_steps, noised, to_words
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream


def plan(**changes):
    fields = {"task": {"name": "cloning"}, "cohort": 27, "episodes": 48, "rounds": 20}
    return Plan(**(fields | {"guarantee": {"epsilon": 8}} | changes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("epsilon", "rounds"), [(8, 20), (1, 5), (3, 60)])
def test_opacus_finds_the_same_epsilon(epsilon, rounds):
    spend, opacus = plan(guarantee={"epsilon": epsilon}, rounds=rounds).spend(), PRVAccountant()
    opacus.history = [(spend.noise_multiplier, spend.sample_rate, spend.releases)]
    assert opacus.get_epsilon(spend.delta) == pytest.approx(epsilon, abs=0.02)


@given(st.floats(1e-3, 1000), st.floats(1e-12, 1e-2))
def test_calibration_and_accounting_are_inverses(epsilon, delta):
    assert epsilon_for(affordable_cost(epsilon, delta), delta) == pytest.approx(epsilon, rel=1e-6)


def test_the_noise_allows_for_a_third_dropping_out_and_two_colluders():
    fleet = plan()
    assert (fleet.survivors, fleet.noise_sharers) == (18, 16)
    assert fleet.sum_noise(16) == pytest.approx(fleet.noise_multiplier)


def test_a_cohort_too_small_to_share_the_noise_adds_all_of_it():
    assert plan(cohort=3).robot_noise == plan(cohort=3).noise_multiplier


def test_surveys_scores_and_local_steps_all_count_as_releases():
    local = {"epsilon": 8, "mode": "local"}
    assert plan(guarantee=local, surveys=3, held_out=1, local={"steps": 4}).releases == 3 + 80 + 1


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 0, -1])
def test_an_epsilon_that_means_nothing_is_refused(bad):
    with pytest.raises(ValueError, match="epsilon"):
        plan(guarantee={"epsilon": bad})


@given(
    st.integers(0, 5), st.integers(1, 9), st.floats(-30, 30), st.sampled_from([0, np.nan, np.inf])
)
def test_no_row_moves_the_sum_by_more_than_one(count, size, exponent, odd):
    rows = (np.random.default_rng(0).standard_normal((count + 1, size)) * 10**exponent).astype("f4")
    rows[0, 0] = odd
    whole = clipped_sum(rows, 0.3)[0]
    for row in range(count + 1):
        assert np.linalg.norm(whole - clipped_sum(np.delete(rows, row, 0), 0.3)[0]) <= 1 + 1e-9


def test_short_rows_pass_unchanged():
    total, lengths = clipped_sum(np.array([[0.3, 0.4], [30, 40]]), 2.0)
    np.testing.assert_allclose([total, lengths], [[0.75, 1.0], [0.25, 25]], 1e-6)


def test_the_noise_is_normal():
    assert kstest(Keystream(bytes(32)).normal(200_000), "norm").pvalue > 0.01


def test_no_global_seed_repeats_the_noise():
    import random

    import torch

    def draw():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
        return Keystream().normal(4)

    assert (draw() != draw()).all()


def test_the_largest_honest_sum_does_not_wrap_around():
    fleet, stream = plan(cohort=10_000, episodes=100), Keystream(bytes(32))
    one = to_words(noised(np.array([100.0, -100.0]), 0.0, fleet, stream))
    np.testing.assert_allclose(from_words(one * np.uint32(10_000), fleet), [1e6, -1e6], 1e-4)


def test_a_plan_that_32_bits_cannot_hold_is_refused():
    with pytest.raises(InputError, match="32-bit"):
        grid_steps(plan(cohort=10_000, episodes=10_000))
