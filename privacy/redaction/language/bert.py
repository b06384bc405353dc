"""Convert a BERT token classifier from safetensors to ONNX with 8-bit weights."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from covey.core.values import Array


def convert(files: Mapping[str, Path], folder: Path) -> None:
    """The graph maps token ids [tokens] to the probabilities of labels [tokens, labels]."""
    config = json.loads(files["config.json"].read_bytes())
    graph = _Graph(load_file(files["model.safetensors"]), config)
    state = graph.embed("ids")
    for index in range(config["num_hidden_layers"]):
        state = graph.layer(state, f"bert.encoder.layer.{index}")
    output = graph.op("Softmax", graph.linear(state, "classifier"))
    body = helper.make_graph(
        graph.nodes,
        "names",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["tokens"])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["tokens", "labels"])],
        graph.constants,
    )
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    onnx.save(model, folder / "model.onnx")
    for name in "config.json", "vocab.txt":
        shutil.copyfile(files[name], folder / name)


class _Graph:
    def __init__(self, weights: Mapping[str, Array], config: Mapping[str, Any]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._weights, self._config = weights, config

    def op(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def embed(self, ids: str) -> str:
        words, places, kinds = (
            self._weights[f"bert.embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        table, scales = _quantised(words, 127)
        rows = self.op("Cast", self.op("Gather", table, ids), to=TensorProto.FLOAT)
        rows = self.op("Mul", rows, self.op("Gather", scales[:, None], ids))
        offsets = self.op("Slice", places + kinds[0], np.array([0]), self.op("Shape", ids))
        return self._add_and_norm(rows, offsets, "bert.embeddings")

    def layer(self, state: str, name: str) -> str:
        heads, width = self._config["num_attention_heads"], self._config["hidden_size"]

        def split(part: str, order: list[int]) -> str:
            projected = self.linear(state, f"{name}.attention.self.{part}")
            shaped = self.op("Reshape", projected, np.array([0, heads, -1]))
            return self.op("Transpose", shaped, perm=order)

        scores = self.op("MatMul", split("query", [1, 0, 2]), split("key", [1, 2, 0]))
        scores = self.op("Mul", scores, np.array((width / heads) ** -0.5, np.float32))
        mixed = self.op("MatMul", self.op("Softmax", scores), split("value", [1, 0, 2]))
        mixed = self.op("Reshape", self.op("Transpose", mixed, perm=[1, 0, 2]), np.array([0, -1]))
        mixed = self.linear(mixed, f"{name}.attention.output.dense")
        state = self._add_and_norm(state, mixed, f"{name}.attention.output")
        wide = self.op("Gelu", self.linear(state, f"{name}.intermediate.dense"))
        narrow = self.linear(wide, f"{name}.output.dense")
        return self._add_and_norm(state, narrow, f"{name}.output")

    def linear(self, rows: str, name: str) -> str:
        # Seven bits, because sums of eight-bit products saturate on processors without VNNI.
        weight, scales = _quantised(self._weights[f"{name}.weight"], 63)
        levels, step, zero = (f"{name}.{part}" for part in ("levels", "step", "zero"))
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [rows], [levels, step, zero]))
        sums = self.op("MatMulInteger", levels, weight.T, zero)
        sums = self.op("Cast", sums, to=TensorProto.FLOAT)
        scaled = self.op("Mul", sums, self.op("Mul", step, scales))
        return self.op("Add", scaled, self._weights[f"{name}.bias"])

    def _add_and_norm(self, first: str, second: str, name: str) -> str:
        gain, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        total, epsilon = self.op("Add", first, second), self._config["layer_norm_eps"]
        return self.op("LayerNormalization", total, gain, bias, epsilon=epsilon)

    def _constant(self, values: Array) -> str:
        self.constants.append(numpy_helper.from_array(values, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)


def _quantised(matrix: Array, largest: int) -> tuple[Array, Array]:
    """Integers [rows, columns], and a scale for each row."""
    scales = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / np.float32(largest)
    return np.round(matrix / scales[:, None]).astype(np.int8), scales
