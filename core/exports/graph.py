"""An export's graph: its tensors, what depends on what, and trial runs."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import prod

import numpy as np
import onnx
from onnx import numpy_helper

from covey.core.errors import InputError
from covey.core.inference.network import TENSOR_TYPES
from covey.core.inference.session import open_session
from covey.core.policy.signature import MAX_TENSOR_VALUES
from covey.core.values import Array

Shapes = Mapping[str, tuple[int, ...]]
REARRANGING = frozenset(
    {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten"}
    | {"Slice", "Split", "Gather", "Concat"}
)


class ExportedGraph:
    """Raises `InputError` unless onnxruntime opens the model, and its inputs are all numbers."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self._session = model, open_session(model.SerializeToString())
        self.outputs: list[str] = [tensor.name for tensor in self._session.get_outputs()]
        self.inputs: dict[str, tuple[int | None, ...]] = {}  # None where a size is left open
        self.types: dict[str, type] = {}
        for tensor in self._session.get_inputs():
            if tensor.type not in TENSOR_TYPES:
                raise InputError(
                    f"its input {tensor.name} is a {tensor.type}, which Covey cannot fill; "
                    "export it with that input fixed, or as float32"
                )
            sizes = (size if isinstance(size, int) and size > 0 else None for size in tensor.shape)
            self.inputs[tensor.name] = tuple(sizes)
            self.types[tensor.name] = TENSOR_TYPES[tensor.type]
        if not self.inputs or not self.outputs:
            raise InputError("its graph has no input or no output; export it again")
        self._readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in model.graph.node:
            for name in filter(None, node.input):
                self._readers[name].append(node)

    def readers(self, tensors: Iterable[str]) -> list[onnx.NodeProto]:
        return [node for name in tensors for node in self._readers[name]]

    def reached_from(self, tensors: Iterable[str], through: Collection[str] = ()) -> set[str]:
        """These tensors and all computed from them, by any operator or only `through` some."""
        reached = set(tensors)
        waiting = list(reached)
        while waiting:
            for node in self._readers[waiting.pop()]:
                if not through or node.op_type in through:
                    waiting += set(node.output) - reached
                    reached.update(node.output)
        return reached

    def per_colour(self, name: str) -> Array | None:
        """The values of a constant that is one number, or one for each colour."""
        graph = self.model.graph
        tensors = [tensor for tensor in graph.initializer if tensor.name == name]
        for node in graph.node:
            if node.op_type == "Constant" and name in node.output:
                tensors += [field.t for field in node.attribute if field.name == "value"]
        if not tensors or prod(tensors[0].dims) not in (1, 3):
            return None
        return numpy_helper.to_array(tensors[0]).astype(float).ravel()

    def sample(self, shapes: Shapes, seed: int) -> dict[str, Array]:
        """Inputs for a trial, the same on every machine."""
        if sum(map(prod, shapes.values())) > MAX_TENSOR_VALUES:
            raise InputError(f"its inputs have more than {MAX_TENSOR_VALUES:,} values")
        rng, feed = np.random.default_rng(seed), dict[str, Array]()
        for name, shape in shapes.items():
            greatest = 255 if self.types[name] is np.uint8 else 1
            feed[name] = np.asarray(greatest * rng.random(shape)).astype(self.types[name])
        return feed

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Every output that is a tensor of numbers."""
        try:
            outputs = zip(self.outputs, self._session.run(None, feed), strict=True)
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"the policy does not run: {error}") from None
        return {
            name: output
            for name, output in outputs
            if isinstance(output, np.ndarray) and output.dtype in TENSOR_TYPES.values()
        }


def words(name: str) -> tuple[str, ...]:
    """A tensor's name in lower-case words, less the `.1` or `:0` that an exporter adds."""
    name = re.sub(r"(?<=\D)[.:]\d+$", "", name)
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name))


def single_step_layer(model: onnx.ModelProto) -> str | None:
    """The operator of a recurrent layer that is given a sequence of one step, if there is one."""
    layers = [node for node in model.graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    if not layers:
        return None
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        tensor.name: [size.dim_value for size in tensor.type.tensor_type.shape.dim]
        for tensor in (*graph.input, *graph.value_info)
    }
    for layer in layers:  # onnxruntime takes only [steps, batch, inputs]
        if shapes.get(layer.input[0], [])[:1] == [1]:
            return str(layer.op_type)
    return None
