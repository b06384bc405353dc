"""Turn a graph's nodes into calls of torch functions, for one robot.

Every node runs once here, on zeros. That folds the constants, fixes every shape, and finds what is
too large before it is allocated.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from covey.core.errors import InputError
from covey.core.model.graph.operators.table import OPERATORS
from covey.core.model.graph.operators.tensors import bounded, from_array
from covey.core.model.graph.structure import (
    RESHAPES,
    PrunedGraph,
    attributes,
    describe,
    ordered,
    stored_tensors,
    to_array,
)
from covey.core.model.graph.support import LIMITED, SETTINGS

MAX_GRAPH_VALUES = 2**29  # in all the tensors that the graph computes for one robot
_TORCH_ERRORS = RuntimeError, IndexError, ValueError, TypeError, KeyError, ZeroDivisionError
_ONNX_ERRORS = onnx.shape_inference.InferenceError, onnx.checker.ValidationError


@dataclass(frozen=True, eq=False)
class NodeCall:
    """One node. An input that it lacks, or that `settings` gives, has an empty name."""

    operator: str
    label: str
    function: partial[Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    settings: tuple[Any, ...]  # for each input: plain numbers, or None

    def arguments(self, values: Mapping[str, Tensor]) -> list[Any]:
        pairs = zip(self.inputs, self.settings, strict=True)
        return [values[name] if name else setting for name, setting in pairs]

    def run(self, values: dict[str, Tensor]) -> None:
        """Add its outputs to `values`."""
        try:
            results = self.function(*self.arguments(values))
        except (*_TORCH_ERRORS, InputError) as error:
            raise InputError(f"{self.label} cannot run: {error}") from None
        if isinstance(results, Tensor):
            values[self.outputs[0]] = results
        else:
            values.update(zip(self.outputs, results, strict=False))


class Interpreter:
    """A graph as torch calls, for inputs of the shapes and types of `samples`.

    `weights` has a value for each stored tensor that trains.
    """

    def __init__(
        self, graph: PrunedGraph, samples: Mapping[str, Tensor], weights: Mapping[str, Tensor]
    ) -> None:
        self.constants: dict[str, Tensor] = {}
        self.weight_calls: list[NodeCall] = []  # those that read weights and constants only
        self.calls: list[NodeCall] = []  # those that depend on the inputs
        self.size = 0  # the number of values that they compute
        self._opset, self._total = graph.opset, 0
        self.varying, self.trained = set(samples), set(weights)
        stored, values = dict(graph.stored), {**samples, **weights}
        with torch.no_grad():
            self._add(graph.nodes, stored, values)
        self._load(graph.outputs, stored, values)
        read = {name for call in (*self.weight_calls, *self.calls) for name in call.inputs}
        for name in (read | set(graph.outputs)) - self.varying - self.trained - {""}:
            self.constants[name] = values[name]
        self.shapes = {name: tuple(value.shape) for name, value in values.items()}
        self.dtypes = {name: value.dtype for name, value in values.items()}

    def shared(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All the values that are the same for every robot."""
        values = {**self.constants, **weights}
        for call in self.weight_calls:
            call.run(values)
        return values

    def _add(
        self, nodes: Iterable[NodeProto], stored: dict[str, TensorProto], values: dict[str, Tensor]
    ) -> None:
        for node in nodes:
            self._load(node.input, stored, values)
            if node.op_type == "If":
                self._add(self._branch(node, stored, values), stored, values)
                continue
            call = self._bound(node, values)
            self._require_room(node, call, values)
            call.run(values)
            if missing := [name for name in call.outputs if name and name not in values]:
                raise InputError(f"{call.label} cannot give its output {missing[0]}")
            if node.op_type in ("Shape", "Size"):
                continue
            outputs = [name for name in call.outputs if name]
            if self.varying.intersection(call.inputs):
                self.varying.update(outputs)
                self.calls.append(call)
                if node.op_type not in RESHAPES:
                    self.size += sum(values[name].numel() for name in outputs)
            elif self.trained.intersection(call.inputs):
                self.trained.update(outputs)
                self.weight_calls.append(call)

    def _load(
        self, names: Iterable[str], stored: Mapping[str, TensorProto], values: dict[str, Tensor]
    ) -> None:
        for name in names:
            if name and name not in values:
                values[name] = from_array(to_array(stored[name]))

    def _branch(
        self, node: NodeProto, stored: dict[str, TensorProto], values: dict[str, Tensor]
    ) -> Iterator[NodeProto]:
        """The nodes of the branch that an If takes. Exporters write it for tests of a shape."""
        taken = "then_branch" if self._setting(node, 0, values, np.any) else "else_branch"
        branch: onnx.GraphProto = attributes(node)[taken]
        own = stored_tensors(branch)
        results = [tensor.name for tensor in branch.output]
        nodes = ordered(branch.node, {*values, *stored, *own}, results)
        if clash := {*values}.intersection([*own, *(name for n in nodes for name in n.output)]):
            raise InputError(f"{describe(node)} uses the name {min(clash)} a second time")
        stored.update(own)
        yield from nodes
        for inner, outer in zip(results, node.output, strict=False):
            yield helper.make_node("Identity", [inner], [outer])

    def _setting(
        self,
        node: NodeProto,
        position: int,
        values: Mapping[str, Tensor],
        convert: Callable[[Any], Any] = np.ndarray.tolist,
    ) -> Any:
        name = node.input[position]
        if name in self.varying or name in self.trained:
            raise InputError(f"{describe(node)} takes a shape or a mode that is not constant")
        return convert(values[name].numpy())

    def _bound(self, node: NodeProto, values: Mapping[str, Tensor]) -> NodeCall:
        function, options = OPERATORS[node.op_type], {}
        for name, value in attributes(node).items():
            if LIMITED.get(node.op_type, {}).get(name) != (value,):
                is_tensor = isinstance(value, TensorProto)
                options[keyword(name)] = from_array(to_array(value)) if is_tensor else value
        context = {"opset": self._opset, "outputs": len(node.output)}
        options |= {name: value for name, value in context.items() if name in _keywords(function)}
        inputs, settings = list(node.input), [None] * len(node.input)
        for position in SETTINGS.get(node.op_type, ()):
            if position < len(inputs) and inputs[position]:
                inputs[position], settings[position] = "", self._setting(node, position, values)
        if node.op_type == "CastLike":
            options["dtype"] = values[inputs.pop()].dtype
        while inputs and not inputs[-1] and settings[len(inputs) - 1] is None:
            inputs.pop()
        return NodeCall(
            node.op_type,
            describe(node),
            partial(function, **options),
            tuple(inputs),
            tuple(node.output),
            tuple(settings[: len(inputs)]),
        )

    def _require_room(self, node: NodeProto, call: NodeCall, values: Mapping[str, Tensor]) -> None:
        try:
            sizes = [bounded(shape) for shape in self._output_shapes(node, call, values)]
        except (*_ONNX_ERRORS, *_TORCH_ERRORS, InputError) as error:
            raise InputError(f"{call.label} cannot run: {error}") from None
        if node.op_type not in RESHAPES:
            self._total += sum(sizes)
        if self._total > MAX_GRAPH_VALUES:
            raise InputError(
                f"the graph computes more than {MAX_GRAPH_VALUES:,} values for one robot; "
                "use a smaller network, or smaller pictures"
            )

    def _output_shapes(
        self, node: NodeProto, call: NodeCall, values: Mapping[str, Tensor]
    ) -> Iterator[list[int]]:
        """What onnx infers, since torch would only tell by allocating."""
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        if node.op_type in RESHAPES or not schema.has_type_and_shape_inference_function:
            yield [values[node.input[0]].numel()]
            return
        arrays = {name: values[name].detach().numpy() for name in node.input if name}
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        }
        settings = [node.input[i] for i, value in enumerate(call.settings) if value is not None]
        data = {name: numpy_helper.from_array(arrays[name], name) for name in settings}
        inferred = onnx.shape_inference.infer_node_outputs(
            schema,
            node,
            types | {"": onnx.TypeProto()},
            data,
            opset_imports=[helper.make_opsetid("", self._opset)],
        )
        for name in filter(None, node.output):
            kind = inferred.get(name, onnx.TypeProto()).tensor_type
            if kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim):
                yield [dim.dim_value for dim in kind.shape.dim]
            else:  # the operators that onnx cannot infer check their own sizes
                yield [max(prod(x.shape) for x in arrays.values())]


def keyword(attribute: str) -> str:
    """The argument by which an operator takes an attribute: `transB` is `trans_b`."""
    return re.sub("([A-Z])", r"_\1", attribute).lower()


@cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
