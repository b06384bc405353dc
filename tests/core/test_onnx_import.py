from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from covey.core.errors import InputError, RefusedError
from covey.core.inference.session import open_session
from covey.core.model.mlp import Mlp
from covey.core.model.onnx_file import read_policy
from covey.core.onnx_import import import_if_raw, import_policy
from tests.support import TRUTH, toy_policy

pytestmark = pytest.mark.filterwarnings("ignore")


class Actor(nn.Module):
    """A normaliser and a perceptron, in the manner of rsl_rl."""

    def __init__(self, *between, after=lambda x: x, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("mean", torch.randn(1, 5))
        self.register_buffer("spread", torch.rand(1, 5))
        layers = [part for layer in between for part in (layer, nn.Linear(8, 8, bias))]
        self.actor, self.after = nn.Sequential(nn.Linear(5, 8), *layers), after

    def forward(self, seen):
        return self.after(self.actor((seen - self.mean) / (self.spread + 0.01)))


def exported(module, folder, **options):
    torch.onnx.export(
        module.eval(), (torch.zeros(1, 5),), folder / "in.onnx", dynamo=False, **options
    )
    return folder / "in.onnx"


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Actor(nn.ELU(), nn.ELU()), {"opset_version": 11}),
        (Actor(nn.ELU(), nn.ELU()), {"opset_version": 18, "do_constant_folding": False}),
        (Actor(nn.ReLU(), bias=False), {}),
        (Actor(nn.Tanh(), after=lambda x: 0.25 * x.tanh()), {}),
        (Actor(nn.SiLU(), after=lambda x: x.split(4, dim=-1)[0].tanh()), {}),
        (Actor(nn.SELU(), after=lambda x: x[:, :3] * torch.tensor([1.0, 2, 3]) - 1), {}),
        (Actor(nn.LeakyReLU(), after=lambda x: x.clamp(-0.5, 0.5)), {}),
        (Actor(), {}),
    ],
)
def test_the_trainable_policy_computes_what_the_original_does(tmp_path, module, options):
    imported = import_policy(exported(module, tmp_path, **options), tmp_path / "out")
    policy, seen = read_policy(imported.policy), torch.randn(50, 5)
    limit = policy.contract.action_limit or np.inf
    ours = Mlp(policy.architecture, policy.weights).act(seen.numpy()).clip(-limit, limit)
    np.testing.assert_allclose(ours, module(seen).detach(), atol=1e-4)
    np.testing.assert_allclose(policy.architecture.input_offset, module.mean[0], 1e-5)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Actor(nn.LayerNorm(8)), "cannot import LayerNormalization"),
        (Actor(nn.Sigmoid()), "cannot import this Gemm"),
        (Actor(nn.ELU(0.5)), "this Elu: its alpha"),
        (Actor(nn.ELU(), nn.ReLU()), "mixes the activations elu, relu"),
        (Actor(after=lambda x: x + x.relu()), "this Add: it joins two branches"),
        (Actor(after=lambda x: x.clamp(0, 1)), "this Clip"),
        (Actor(after=torch.relu), "only by Tanh"),
    ],
)
def test_what_cannot_be_taken_is_named(tmp_path, module, message):
    with pytest.raises(InputError, match=f"in.onnx: .*{message}"):
        import_policy(exported(module, tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_import_that_differs_from_the_original_is_not_written(tmp_path):
    rounded = Actor(after=lambda x: x.long().float())
    with pytest.raises(RefusedError, match="differs"):
        import_policy(exported(rounded, tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@given(st.data())
def test_a_damaged_file_is_imported_or_refused_but_never_crashes(tmp_path_factory, data):
    damaged, folder = bytearray(toy_policy(1)), tmp_path_factory.mktemp("damaged")
    damaged[data.draw(st.integers(0, 520))] ^= data.draw(st.integers(1, 255))
    (folder / "in.onnx").write_bytes(damaged)
    with suppress(InputError, RefusedError):
        assert import_policy(folder / "in.onnx", folder / "out").outputs == 2


def test_a_covey_policy_imports_unchanged(tmp_path):
    (tmp_path / "in.onnx").write_bytes(toy_policy(1))
    imported = import_policy(tmp_path / "in.onnx", tmp_path / "out")
    np.testing.assert_equal(read_policy(imported.policy).weights, TRUTH)


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "sizes"), [("go1", (48, 12)), ("g1", (103, 29))])
def test_mujoco_playgrounds_policies_train_as_they_run(data, tmp_path, name, sizes):
    original = data / "onnx" / "mujoco_playground" / f"{name}_policy.onnx"
    imported = import_policy(original, tmp_path)
    assert (imported.inputs, imported.outputs) == sizes
    policy, session = read_policy(imported.policy), open_session(original.read_bytes())
    seen = np.random.default_rng(1).normal(0, 0.3, (20, sizes[0])).astype(np.float32)
    theirs = np.vstack([session.run(None, {"obs": row[None]})[0] for row in seen])
    np.testing.assert_allclose(
        Mlp(policy.architecture, policy.weights).act(seen), theirs, atol=1e-4
    )


@pytest.mark.parametrize("read", [open_session, import_if_raw])
def test_a_policy_cannot_name_a_file_in_the_working_directory(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.load_model_from_string(toy_policy())
    onnx.save(model, "policy.onnx", save_as_external_data=True, location="key", size_threshold=0)
    with pytest.raises(InputError, match=r"second file|External data path"):
        read((tmp_path / "policy.onnx").read_bytes())
