"""Policies written node by node, for forms that torch's exporter does not make."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from covey.core.policy.signature import GraphInput, Signature
from tests.graphs import plain_contract, with_signature


def handmade(nodes, dtype=TensorProto.FLOAT, outputs=("actions",), **constants):
    """A policy from `obs` [1, 12] to `actions`. A tuple stands for random values of that shape."""
    rng, numbers = np.random.default_rng(0), helper.tensor_dtype_to_np_dtype(dtype)
    arrays = {
        name: rng.normal(0, 0.3, value).astype(numbers) if type(value) is tuple else np.array(value)
        for name, value in constants.items()
    }
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("obs", dtype, [1, 12])],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    signature = Signature(inputs=[GraphInput(name="obs", shape=(1, 12))], action="actions")
    return with_signature(model.SerializeToString(), plain_contract(12, 4), signature)
