"""The preconditioner and the strategies, on a user's own graph."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from torch import nn

from covey.core.episode import ACTION, OBSERVATION, Episode, EpisodeHeader
from covey.core.errors import InputError
from covey.core.learning.objective import Objective
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.model.trainable import model_for
from covey.core.model.whitening import Whitening
from covey.core.policy.signature import GraphInput, Signature
from covey.core.policy.spec import MlpSpec, Trainable
from covey.core.runtime import PolicyRuntime
from covey.core.task import Cloning
from covey.strategies import base
from covey.strategies.base import PublicData, Round
from covey.strategies.fedsgd import FedSgd
from covey.strategies.flower.one_round import shapes_of
from covey.strategies.preconditioner import preconditioner
from covey.strategies.subspace import Subspace
from tests.graphs import Recurrent, exported, lstm_policy, plain_contract, with_signature

CONTRACT = plain_contract(6, 2)
SPREAD = np.array([3, 1, 1, 0.3, 0.3, 0.1], np.float32)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = torch.tensor(factor)

    def forward(self, values):
        return values * self.factor


def file_of(*layers, contract=CONTRACT, shape=(1, 6)):
    module = nn.Sequential(*layers)
    generator = torch.Generator().manual_seed(0)
    for tensor in module.parameters():
        nn.init.normal_(tensor, std=tensor.shape[-1] ** -0.5, generator=generator)
    file = exported(module, {"obs": torch.zeros(shape)}, ["out"])
    signature = Signature(inputs=[GraphInput(name="obs", shape=shape)], action="out")
    return with_signature(file, contract, signature)


def perceptron(*after, **options):
    return file_of(nn.Linear(6, 8), nn.ELU(), nn.Linear(8, 2), *after, **options)


def convolution():
    layers = nn.Conv1d(2, 4, 2), nn.ELU(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 2)
    return file_of(*layers, shape=(1, 2, 3))


def episodes_of(file, count=6):
    """The policy's own actions, plus something that it can learn."""
    rng, runtime, episodes = np.random.default_rng(0), PolicyRuntime(file), []
    for _ in range(count):
        seen = SPREAD * rng.standard_normal((30, 6), np.float32)
        own = runtime.play({OBSERVATION: seen})
        channels = {OBSERVATION: seen, ACTION: 1.1 * own + 0.3 * own.std(axis=0)}
        episodes.append(Episode(EpisodeHeader(started=datetime.now(UTC)), channels))
    return episodes


def loss_left(file, strategy, rounds, trainable=None):
    """The share of the loss that is left after training without noise."""
    policy, task = from_onnx(file, trainable or Trainable()), Cloning()
    spec, weights, episodes = policy.architecture, policy.weights, episodes_of(file)
    guidance = strategy.guidance(spec, weights, task, PublicData.of(task, episodes, 30))
    sent = guidance.whitening
    whitening = Whitening.from_flat(spec, sent.ranks, sent.flat(), sent.compact)
    objective, losses = Objective(spec, task, 30), []
    encoded = [objective.encode(episode) for episode in episodes]
    for number in range(1, rounds + 2):
        objective.model.load(weights)
        losses.append(np.mean([objective.score(episode) for episode in encoded]))
        update = -whitening.to_coordinates(np.mean([*map(objective.gradient, encoded)], axis=0))
        facts = Round(number=number, planned=rounds, noise=0, clip_norm=1, rows=10**6)
        weights = weights + sent.to_weights(strategy.step(update, guidance.state, facts))
    return losses[-1] / losses[0]


@pytest.mark.parametrize("scale", [None, 40.0])
def test_a_perceptrons_graph_gets_the_preconditioner_of_the_same_perceptron(scale):
    graph = from_onnx(perceptron(*([nn.Tanh(), Scaled(scale)] if scale else [])))
    own = MlpSpec.for_contract(CONTRACT, (8,)).model_copy(
        update={"activation": "elu", "squash": bool(scale), "output_scale": scale or 1.0}
    )
    public = SPREAD * np.random.default_rng(0).standard_normal((200, 6), np.float32)
    theirs, ours = (
        preconditioner(spec, graph.weights, public) for spec in (graph.architecture, own)
    )
    np.testing.assert_allclose(theirs.flat(), ours.flat(), atol=1e-4)
    assert shapes_of(graph.architecture) == shapes_of(own)
    assert list(shapes_of(own)) == ["weight_0", "bias_0", "weight_1", "bias_1"]


def test_other_graphs_show_flower_their_own_names():
    spec = from_onnx(lstm_policy(CONTRACT)).architecture
    assert shapes_of(spec) == {tensor.name: tensor.shape for tensor in spec.tensors}


@pytest.mark.parametrize(
    ("make", "trainable"),
    [
        (lambda: lstm_policy(CONTRACT), None),
        (lambda: lstm_policy(CONTRACT), Trainable(weights=("*LSTM*",))),
        (convolution, None),
        (lambda: perceptron(shape=(1, 1, 6)), None),  # its matrices are stored inputs first
        (perceptron, Trainable(rank=6)),
    ],
)
def test_one_step_size_suits_every_kind_of_tensor(make, trainable):
    assert loss_left(make(), FedSgd(learning_rate=0.3), 8, trainable) < 0.4


@pytest.mark.parametrize(
    "make",
    [
        perceptron,
        lambda: perceptron(Scaled([30.0, 10.0])),
        lambda: lstm_policy(CONTRACT, Recurrent(6, 2, seed=1)),
    ],
)
def test_subspace_trains_the_last_dense_layer_in_any_units(make):
    assert loss_left(make(), Subspace(), 4) < 0.25


def test_a_default_runs_noise_barely_moves_the_actions_of_a_wide_graph():
    hidden = nn.Linear(6, 200), nn.ELU(), nn.Linear(200, 200), nn.ELU()
    file = file_of(*hidden, nn.Linear(200, 2), Scaled(0.2), nn.Tanh())
    policy, seen = from_onnx(file), [episode.channels[OBSERVATION] for episode in episodes_of(file)]
    public, rounds = PublicData.of_observations(seen), 20
    before = PolicyRuntime(file)(public.observations)

    def change(share):
        rng, state, weights = np.random.default_rng(1), {}, policy.weights
        for number in range(1, rounds + 1):
            facts = Round(number=number, planned=rounds, noise=0.01, clip_norm=1, drift_share=share)
            step = FedSgd().step(rng.normal(0, 0.01, len(weights)), state, facts)
            weights = weights + guidance.whitening.to_weights(step)
        after = PolicyRuntime(to_onnx(replace(policy, weights=weights)))(public.observations)
        return np.linalg.norm(after - before) / np.linalg.norm(before - before.mean(axis=0))

    guidance = FedSgd().guidance(policy.architecture, policy.weights, Cloning(), public)
    assert 0.01 < change(guidance.drift_share) < 0.08 < change(1.0)


def test_subspace_needs_a_dense_layer_that_trains():
    with pytest.raises(InputError, match="trains a dense layer"):
        loss_left(lstm_policy(CONTRACT), Subspace(), 1, Trainable(weights=("*LSTM*",)))


def test_a_wide_layer_gets_a_small_factor_that_still_evens_out_its_inputs():
    contract, rng = plain_contract(1500, 2), np.random.default_rng(0)
    policy = from_onnx(file_of(nn.Linear(1500, 2), contract=contract, shape=(1, 1500)))
    mixing = rng.standard_normal((5, 1500), np.float32)
    public = rng.standard_normal((400, 5), np.float32) @ mixing
    whitening = preconditioner(policy.architecture, policy.weights, public)
    assert whitening.compact == (0,) and len(whitening.flat()) < 130 * 1501
    gradients = np.zeros((400, policy.architecture.parameters), np.float32)
    gradients[:, :1500] = public * model_for(policy.architecture).loss_scale
    squares = np.linalg.svd(whitening.to_coordinates(gradients), compute_uv=False)[:5] ** 2 / 400
    assert squares == pytest.approx(1 / 1.3, rel=0.15)
    with pytest.raises(InputError, match="does not fit"):
        Whitening.from_flat(policy.architecture, whitening.ranks, whitening.flat())


def test_a_policy_with_a_camera_is_guided_by_some_public_pictures(monkeypatch):
    monkeypatch.setattr(base, "_MOST_VALUES", 48 * 4806)
    contract = plain_contract(6, 2, cameras=[{"name": "wrist", "height": 40, "width": 40}])
    module = nn.Sequential(nn.Conv2d(3, 2, 10, 10), nn.ELU(), nn.Flatten(), nn.Linear(32, 2))
    picture = GraphInput(name="picture", shape=(1, 3, 40, 40), reads=("wrist",))
    file = exported(module, {"picture": torch.zeros(picture.shape)}, ["out"])
    policy = from_onnx(with_signature(file, contract, Signature(inputs=[picture], action="out")))
    task, rng = Cloning(inputs=(OBSERVATION, "wrist")), np.random.default_rng(0)
    episodes = [
        Episode(episode.header, {**episode.channels, "wrist": rng.random((30, 4800), np.float32)})
        for episode in episodes_of(perceptron())
    ]
    public = PublicData.of(task, episodes, 8)
    assert 24 <= len(public.observations) == sum(public.lengths) <= 48
    guidance = FedSgd().guidance(policy.architecture, policy.weights, task, public)
    assert guidance.whitening.size == policy.architecture.parameters
    blind = PublicData(observations=public.observations[:, :6])
    assert FedSgd().guidance(policy.architecture, policy.weights, task, blind) is None
