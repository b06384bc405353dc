import math

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from covey.core.policy.spec import MlpSpec
from covey.strategies.adaptive import FedAdam, FedYogi
from covey.strategies.averaging import FedAvg, FedAvgM
from covey.strategies.base import Round, scheduled_step
from covey.strategies.buffer import Buffer
from covey.strategies.fedsgd import FedSgd
from covey.strategies.preconditioner import preconditioner
from covey.strategies.robust import Krum, Median, TrimmedMean


def steps(strategy, updates, noise=0.0):
    state, planned = {}, len(updates)
    rounds = (
        Round(number=n + 1, planned=planned, noise=noise, clip_norm=1) for n in range(planned)
    )
    return [
        scheduled_step(strategy, np.atleast_1d(update).astype(float), state, now)
        for update, now in zip(updates, rounds, strict=True)
    ]


def as_replies(updates):
    return [
        Message(
            content=RecordDict(
                {"arrays": ArrayRecord([update]), "metrics": MetricRecord({"num-examples": 1})}
            ),
            metadata=Metadata(0, "", node, 0, "", "", 0.0, 0.0, "train"),
        )
        for node, update in enumerate(updates)
    ]


ADAPTIVE = {"learning_rate": 0.1, "beta_1": 0.5, "beta_2": 0.75, "tau": 1.0}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (FedAvg(), [3, -1]),
        (FedAvg(decay=True), [3, -0.5]),
        (FedAvgM(momentum=0.9, learning_rate=2), [6, 2 * (2.7 - 1)]),
        (FedSgd(learning_rate=0.5, momentum=0), [1.5, -0.5]),
        # m is 1.5, then 0.25. From v = tau^2 = 1, Adam's v is 3, then 2.5; Yogi's is 3.25, then 3.
        (FedAdam(**ADAPTIVE), [0.15 / (3**0.5 + 1), 0.025 / (2.5**0.5 + 1)]),
        (FedYogi(**ADAPTIVE), [0.15 / (3.25**0.5 + 1), 0.025 / (3**0.5 + 1)]),
    ],
)
def test_two_steps_worked_out_from_the_papers(strategy, expected):
    np.testing.assert_allclose(np.ravel(steps(strategy, [3, -1])), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FedAvg(), flower.FedAvg()),
        (
            FedAvgM(learning_rate=0.7, momentum=0.9),
            flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
        ),
        (FedYogi(learning_rate=0.1, tau=1e-9), flower.FedYogi(eta=0.1, tau=1e-9)),
        (FedAdam(learning_rate=0.1, tau=1e-9), flower.FedAdam(eta=0.1, tau=1e-9)),
    ],
)
def test_the_steps_are_flowers(ours, theirs):
    updates, weights = np.random.default_rng(0).standard_normal((5, 3, 4)), np.zeros(4)
    for number, (robots, step) in enumerate(
        zip(updates, steps(ours, updates.mean(1)), strict=True), 1
    ):
        sent = ArrayRecord([weights]) if isinstance(theirs, flower.FedAvgM) else {"0": weights}
        theirs.current_arrays = sent
        (after,) = theirs.aggregate_train(number, as_replies(weights + robots))[
            0
        ].to_numpy_ndarrays()
        if type(theirs) is flower.FedAdam:  # it adds a bias correction that the paper lacks
            step = step * math.sqrt(1 - 0.99 ** (number + 1)) / (1 - 0.9 ** (number + 1))
        np.testing.assert_allclose(after - weights, step, rtol=1e-6)
        weights = after


@pytest.mark.parametrize(
    ("rule", "expected"), [(Median(), 2), (TrimmedMean(), 7 / 3), (Krum(), 1), (Krum(keep=3), 1)]
)
def test_flowers_robust_rules_ignore_an_outlier(rule, expected):
    assert rule.combine(
        [np.array([value]) for value in (0.0, 1.0, 2.0, 4.0, 1e6)]
    ) == pytest.approx([expected])


def test_fedsgd_lets_the_noise_move_a_weight_by_its_drift():
    noise = 0.2 * np.random.default_rng(0).standard_normal((50, 4000))
    assert np.sum(steps(FedSgd(drift=0.01), noise, 0.2), axis=0).std() == pytest.approx(0.01, 0.05)


def test_the_buffer_weighs_a_stale_update_as_fedbuff_does():
    buffer = Buffer(2)
    buffer.add(np.array([4.0]), noise=6, staleness=0)
    buffer.add(np.array([8.0]), noise=16, staleness=3)
    update, noise = buffer.drain()
    assert (update.tolist(), noise, len(buffer)) == ([(4 + 8 / 2) / 2], 5, 0)


def test_for_a_linear_policy_the_preconditioner_is_the_damped_inverse_of_the_inputs_moments():
    model = MlpSpec(input_offset=(0, 0), input_scale=(1, 1), hidden=(), outputs=1)
    public = np.random.default_rng(1).standard_normal((50_000, 2)) * [3, 0.1]
    whiten = preconditioner(model, np.zeros(3), public)
    moments = np.array([9 * 1.245, 0.01 * 1.245, 1])  # half of the samples gain 0.7^2
    expected = 1 / (moments + 0.3 * moments.mean()) / 1.3
    np.testing.assert_allclose(
        [whiten.to_weights(row) for row in whiten.to_coordinates(np.eye(3))],
        np.diag(expected),
        rtol=0.08,
        atol=0.01,
    )
