"""The jobs' estimates, from sums with simulated noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.contract import Actuator, PolicyContract, Term
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.system.plugins import Choice
from covey.privacy.jobs.comparison import Encoding
from covey.privacy.jobs.evaluation import EvaluatedPolicy, Evaluation
from covey.privacy.jobs.scales import Scales
from covey.privacy.jobs.statistic import Statistic
from tests.summing import answered, remembering
from tests.support import demonstration, episode

ARM = PolicyContract(
    hardware="arm",
    control_hz=10,
    observation=(Term(name="state", offset=(0, 0)),),
    actuators=(Actuator(name="elbow"), Actuator(name="wrist")),
)


def arm_policy(gain):
    shape = MlpSpec.for_contract(ARM, ())
    weights = np.array([gain, 0, 0, gain, 0, 0], np.float32)
    return EvaluatedPolicy.of(f"gain {gain}", to_onnx(Policy(ARM, shape, weights)))


def arm_episode(rng, size=1.0):
    """The right gain is 1.5, and episodes differ in size."""
    states = size * rng.lognormal(0, 0.3) * rng.standard_normal((20, 2)) * [1, 2]
    return Episode(demonstration(0).header, {OBSERVATION: states, ACTION: 1.5 * states})


def evaluation(*gains, **options):
    policies = list(map(arm_policy, gains))
    return Evaluation(policies=policies, contract=ARM, task=Choice(name="cloning"), **options)


@pytest.fixture(scope="module")
def population():
    rng = np.random.default_rng(0)
    return [arm_episode(rng) for _ in range(300)]


def test_without_noise_the_errors_are_the_mean_squared_ones_in_the_datas_units(population):
    job, rng = evaluation(1.3, 9.0, by_joint=True), np.random.default_rng(0)
    found = answered(job, population, 0.0, rng)
    squares = np.mean([np.square(its.channels[OBSERVATION]).mean(0) for its in population], axis=0)
    for policy, gain in zip(found.policies, (1.3, 9.0, 1.0), strict=True):
        wanted = (1.5 - gain) ** 2 * squares
        assert policy.error.value == pytest.approx(wanted.mean(), rel=1e-4)
        assert [its.value for its in policy.joints.values()] == pytest.approx(wanted, rel=1e-4)
    assert found.policies[-1].name == "holding position"
    assert [pair.wins.value for pair in found.pairs] == pytest.approx([1, 1, 0])
    clear = job.in_the_clear(population).pairs[0].difference
    assert dict(clear) == pytest.approx(dict(found.pairs[0].difference), rel=1e-3)


@pytest.mark.parametrize(("episodes", "public"), [(100, True), (100, False), (1000, True)])
def test_the_intervals_cover_the_truth_as_often_as_they_claim(population, episodes, public):
    job, rng = evaluation(1.3, 1.25), np.random.default_rng(1)
    job = job.scaled_by(population[:5]) if public else job
    job = remembering(job)
    truth = job.encoding.design @ np.mean([job.errors(its) for its in population], axis=0)
    covered, rows = [], {}
    for _ in range(100):
        counts = rng.multinomial(episodes, [1 / len(population)] * len(population))
        found = answered(job, population, 3.0, rng, counts, rows)
        estimates = [its.error for its in found.policies] + [its.difference for its in found.pairs]
        if all(estimates):
            covered.append(
                [its.low <= true <= its.high for its, true in zip(estimates, truth, strict=True)]
            )
    assert len(covered) > 92
    assert 0.93 <= np.mean(covered) < 0.999
    assert np.mean(covered, axis=0).min() >= 0.89


def test_a_cap_that_is_too_low_rises_or_withholds_the_errors(population):
    rng = np.random.default_rng(2)
    tiny = [arm_episode(rng, size=0.2) for _ in range(5)]
    job = evaluation(1.3, measurements=5).scaled_by(tiny)
    true = np.mean([job.errors(its)[0] for its in population])
    error = answered(job, population, 0.1, rng).policies[0].error
    assert error.low < true < error.high < 2 * true
    once = answered(job.model_copy(update={"measurements": 1}), population, 0.5, rng)
    assert (once.policies[0].error, once.pairs[0].difference) == (None, None)
    assert (once.capped.value > 0.8, "above the highest cap" in once.problem) == (True, True)
    assert once.pairs[0].wins.low > 0.9


def test_noise_alone_gives_no_error():
    rng = np.random.default_rng(3)
    found = [answered(evaluation(1.3), [], 3.0, rng) for _ in range(100)]
    assert {its.policies[0].error for its in found} == {None}


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=5), st.floats(1e-9, 1e9))
def test_an_episodes_vector_needs_no_further_clipping(errors, size):
    encoding = Encoding(len(errors))
    scales = Scales(centres=[size] * len(errors), sizes=[size] * len(encoding.design))
    assert np.linalg.norm(encoding.row(np.array(errors), scales)) <= 1 + 1e-9


LENGTHS = [episode(number, steps=10 + number % 40, takeover=slice(5)) for number in range(200)]


def statistic(kind, quantity="duration_s", **options):
    return Statistic(statistic=kind, quantity=quantity, control_hz=10, **options)


def test_a_statistic_is_exact_without_noise_and_covered_with_it():
    rng = np.random.default_rng(4)
    exact = answered(statistic("histogram", range=(2, 4), bins=2), LENGTHS, 0.0, rng)
    assert [part.count.value for part in exact.bins] == [50, 50, 55, 45]
    assert answered(
        statistic("mean", "takeovers", range=(0, 4)), LENGTHS, 0.0, rng
    ).mean.value == pytest.approx(1)
    assert answered(statistic("mean", "energy_j", range=(0, 1)), LENGTHS, 0.0, rng).count.value == 0
    job, rows = statistic("mean", range=(0, 6)), {}
    found = [answered(job, LENGTHS, 5.0, rng, rows=rows) for _ in range(400)]
    assert 0.92 < np.mean([its.mean.low < 2.95 < its.mean.high for its in found if its.mean]) < 0.98
    assert 0.92 < np.mean([its.count.low < 200 < its.count.high for its in found]) < 0.98


def test_a_mean_is_never_the_end_of_its_range():
    found = answered(statistic("mean", range=(0, 2)), LENGTHS, 1.0, np.random.default_rng(5))
    assert (found.mean, "wider range" in found.problem) == (None, True)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"quantity": None}, "needs a quantity"),
        ({"quantity": "latitude_deg"}, "not a declared quantity"),
        ({}, "give the range"),
        ({"range": (3, 3)}, "from a lower to a higher"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(options, fault):
    with pytest.raises(ValueError, match=fault):
        statistic("mean", **options)
