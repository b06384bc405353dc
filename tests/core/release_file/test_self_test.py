import numpy as np
import pytest
import torch
from onnx import parser

from covey.core.errors import InputError
from covey.core.inference.actor import Actor
from covey.core.policy.signature import GraphInput, Signature
from covey.core.release_file import bundle, self_test
from tests.graphs import exported, plain_contract, with_signature
from tests.policy_kinds import CHOICES, KINDS, Function, manifest_for, policy_of

KEY = bytes(32)


def fault_after(onnx, change):
    """What the self-test says if the signer's processor had given other results."""
    inputs, outputs = self_test.vectors(manifest := manifest_for(onnx), onnx)
    results = change(np.frombuffer(outputs, "<f4").copy())
    return self_test.fault(manifest, onnx, inputs, results.astype("<f4").tobytes())


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_passes_its_own_test_and_fails_a_changed_one(kind):
    onnx = KINDS[kind]()
    sealed = bundle.seal(manifest := manifest_for(onnx), onnx, KEY)
    assert bundle.self_tested(sealed, KEY) == onnx
    assert len(sealed) < len(onnx) + len(manifest.to_json()) + 500  # so it holds no pictures
    assert fault_after(onnx, lambda results: results[::-1] + 1)


@pytest.mark.parametrize("kind", ["recurrent", "chunks", "ensemble", "pictures"])
def test_it_reaches_the_state_the_later_chunks_and_the_pictures(kind, monkeypatch):
    onnx = KINDS[kind]()
    sealed = bundle.seal(manifest_for(onnx), onnx, KEY)
    if kind == "pictures":
        monkeypatch.setattr("covey.core.inference.network._pixels", lambda *_: 0)
    else:
        act = Actor.act
        monkeypatch.setattr(Actor, "act", lambda actor, *given: actor.reset() or act(actor, *given))
    with pytest.raises(bundle.SelfTestError, match="from the signed one"):
        bundle.self_tested(sealed, KEY)


def test_only_a_graph_in_half_precision_may_round_as_coarsely():
    inside = policy_of(lambda obs: (obs[:, :2].half() * 3).float())
    for onnx in KINDS["half precision"](), inside:
        assert fault_after(onnx, lambda results: results * 1.01) is None
        assert fault_after(onnx, lambda results: results * 1.1)
    assert fault_after(KINDS["chunks"](), lambda results: results * 1.01)


def test_a_near_tie_between_choices_may_fall_either_way():
    mask = torch.tensor([1, 1.00001, -np.inf])
    tied = policy_of(lambda obs: obs * 0 + mask, plain_contract(3, 2, choices=CHOICES))
    assert fault_after(tied, lambda scores: scores.reshape(8, 3)[:, [1, 0, 2]]) is None
    assert fault_after(KINDS["choice"](), lambda index: index + np.eye(8)[0]) is None
    assert "8 of 8" in fault_after(KINDS["choice"](), lambda index: index + 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda obs: obs[:, :2] + 1e-9 * torch.randn_like(obs[:, :2]), "RandomNormalLike"),
        (lambda obs: obs.softmax(1).multinomial(1).float() + obs[:, :2], "Multinomial"),
    ],
)
def test_a_policy_that_acts_at_random_is_not_sealed(function, cause):
    onnx = policy_of(function)
    with pytest.raises(InputError, match=f"acts at random .*{cause}.*export its mean"):
        bundle.seal(manifest_for(onnx), onnx, KEY)


def test_a_dropout_in_training_mode_is_not_sealed():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        policy (float[1, 64] obs) => (float[1, 64] out) <float share = {0.5}, bool training = {1}> {
            kept, mask = Dropout (obs, share, training)
            out = Cast <to = 1> (mask)
        }""")
    signature = Signature(inputs=[GraphInput(name="obs", shape=(1, 64))], action="out")
    onnx = with_signature(model.SerializeToString(), plain_contract(64, 64), signature)
    with pytest.raises(InputError, match=r"acts at random .*Dropout"):
        bundle.seal(manifest_for(onnx), onnx, KEY)


def test_a_sample_in_an_output_that_is_not_the_action_does_no_harm():
    module = Function(lambda obs: (obs[:, :2] * 2, obs + torch.randn_like(obs)))
    file = exported(module, {"obs": torch.zeros(1, 3)}, ["mean", "sample"])
    signature = Signature(inputs=[GraphInput(name="obs", shape=(1, 3))], action="mean")
    assert fault_after(with_signature(file, plain_contract(3, 2), signature), np.copy) is None
