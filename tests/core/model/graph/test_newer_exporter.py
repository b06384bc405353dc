"""torch's default exporter takes seconds for each module, so these tests are not quick ones."""

import warnings

import pytest
import torch

from covey.core.model.graph.module import GraphModule
from covey.core.model.onnx_file import from_onnx
from covey.core.policy.spec import Trainable
from tests.core.model.graph import networks
from tests.core.model.graph.networks import assert_trains_like, policy_of

pytestmark = pytest.mark.full_size


def export(module, inputs, outputs, **options):
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            verbose=False,
            **options,
        )
    return program.model_proto.SerializeToString()


@pytest.mark.parametrize(
    ("build", "opset"),
    [(build, 18) for build in networks.MEMORYLESS if build is not networks.weight_norm]
    + [(networks.transformer, 23), (networks.convolutions, 23)],
)
def test_a_graph_trains_as_its_torch_module_does(build, opset):
    original = networks.trained_a_little(build())  # the exporter drops a bias of zeros
    assert_trains_like(original, policy_of(original, export=export, opset_version=opset))


@pytest.mark.parametrize("name", networks.FUSED)
def test_a_recurrent_graph_is_fused_and_its_modules_have_their_names(name):
    original, state = networks.FUSED[name]()
    data = policy_of(original, state, export=export)
    spec = from_onnx(data, Trainable(weights=["rnn.*"])).architecture
    assert spec.parameters == sum(part.numel() for part in original.rnn.parameters())
    assert GraphModule(spec).is_fused
    assert_trains_like(original, data, state)
