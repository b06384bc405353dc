"""Tell a graph's weights from its other constants, by the places where they are used.

A constant is a weight if a dense, convolution, recurrent, embedding or normalisation layer takes
it, directly or after it was moved or combined with other constants. Whatever only shifts, scales
or masks values between those layers, or around them, is not.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal, TypeAlias

import numpy as np
from onnx import NodeProto

from covey.core.errors import InputError
from covey.core.model.graph.structure import (
    MOVES,
    RECURRENT,
    RESHAPES,
    PrunedGraph,
    attributes,
    describe,
    values_read,
)
from covey.core.model.graph.support import (
    FLOATS,
    LAYERS,
    NORMALISATIONS,
    REDUCTIONS,
    WITHOUT_GRADIENT,
)
from covey.core.values import Array

Role: TypeAlias = Literal["weight", "bias", "scale", "embedding"]
# What a value is, on its way through a layer that the exporter spelled out.
_Stage: TypeAlias = Literal["product", "moment", "spread", "normalised", "scaled"]
_ARITHMETIC = REDUCTIONS | {"Add", "Div", "Mul", "Neg", "Pow", "Sqrt", "Sub", "Exp", "Softplus"}
# What a spelled-out normalisation does to its mean or its spread, such as adding an epsilon.
_ADJUSTMENTS = {"Add", "Clip", "Div", "Max", "Mul", "Reciprocal", "Relu", "Sub", "Where"}
_LEARNED_NAME = re.compile("embed|token|quer", re.IGNORECASE)
_NORMALISER_NAME = re.compile(r"(^|[./_])(mean|std|offset|default|pose)(_[a-z_]+)?$", re.IGNORECASE)
_MASK_VALUE = 1e3  # an attention mask holds greater ones


@dataclass(frozen=True)
class Use:
    """A stored tensor, and one way by which it reaches a layer."""

    tensor: str
    role: Role
    path: tuple[tuple[NodeProto, int], ...]  # each node and its input, from the layer back
    inputs_first: bool = False  # the layer takes a matrix as [inputs, outputs]
    follows: NodeProto | None = None  # the product to which a separate node adds this bias

    @property
    def layer(self) -> NodeProto:
        return self.path[0][0]

    @property
    def is_stored_inputs_first(self) -> bool:
        turns = sum(node.op_type == "Transpose" for node, _ in self.path)
        return self.inputs_first != bool(turns % 2)


def weight_uses(graph: PrunedGraph) -> list[Use]:
    """Every use of a weight from which a gradient can reach the graph's outputs, in order."""
    return list(_Search(graph).uses())


def moved_inputs(node: NodeProto) -> range:
    """The positions of the inputs whose values a node in `MOVES` passes on."""
    return range(len(node.input) if node.op_type == "Concat" else 1)


def is_uniform(values: Array) -> bool:
    return bool((values == values.flat[0]).all()) if values.size else True


class _Search:
    def __init__(self, graph: PrunedGraph) -> None:
        self._graph = graph
        self._initializers = {tensor.name for tensor in graph.model.graph.initializer}
        self._stages: dict[str, tuple[_Stage, NodeProto]] = {}
        self._after_layer: set[str] = set()
        self._before_layer: set[str] = set()
        self._with_gradient = set(graph.outputs)
        for node in reversed(graph.nodes):
            if node.op_type in LAYERS or self._before_layer.intersection(node.output):
                self._before_layer.update(values_read(node))
            if node.op_type not in WITHOUT_GRADIENT and self._with_gradient.intersection(
                node.output
            ):
                self._with_gradient.update(values_read(node))

    def uses(self) -> Iterator[Use]:
        for node in self._graph.nodes:
            if not self._with_gradient.intersection(node.output):
                continue
            uses = list(self._uses_by(node))
            yield from uses
            if node.op_type in LAYERS or uses or self._after_layer.intersection(values_read(node)):
                self._after_layer.update(filter(None, node.output))
            if self._is_activation(node.output[0]) and (stage := self._stage_after(node, uses)):
                self._stages[node.output[0]] = stage

    def _uses_by(self, node: NodeProto) -> Iterator[Use]:
        operator = node.op_type
        if operator in ("Gemm", "MatMul", "Einsum"):
            yield from self._dense(node)
        elif operator in ("Conv", "ConvTranspose"):
            yield from self._traced(node, 1, "weight")
            yield from self._traced(node, 2, "bias")
        elif operator in RECURRENT:
            yield from self._traced(node, 1, "weight")
            yield from self._traced(node, 2, "weight")
            yield from self._traced(node, 3, "bias")
            yield from self._traced(node, 7, "scale")
        elif operator in NORMALISATIONS:
            yield from self._normalisation(node)
        elif operator == "PRelu":
            yield from self._traced(node, 1, "scale")
        elif node.output[0] in self._before_layer and operator == "Gather":
            yield from self._looked_up(node)
        elif operator in ("Add", "Sub", "Mul", "Concat"):
            for position in range(len(node.input)):
                yield from self._spelled_out(node, position) or self._table(node, position)

    def _dense(self, node: NodeProto) -> Iterator[Use]:
        settings, factors = attributes(node), node.input[: 2 if node.op_type == "Gemm" else None]
        on_constants = not self._graph.varying.intersection(factors)
        for position in range(len(factors)):
            turned = bool(settings.get("transB" if position else "transA"))
            inputs_first = turned != bool(position)
            if node.op_type == "Einsum":
                operands, _, result = settings["equation"].replace(" ", "").partition("->")
                inputs_first = operands.split(",")[position][:1] not in result
            for use in self._traced(node, position, "weight", inputs_first):
                is_blank_input = on_constants and not position and is_uniform(self._values(use))
                if not is_blank_input:
                    yield use
        if node.op_type == "Gemm":
            yield from self._traced(node, 2, "bias")

    def _normalisation(self, node: NodeProto) -> list[Use]:
        is_hidden = node.input[0] in self._after_layer and node.output[0] in self._before_layer
        if node.op_type == "BatchNormalization" and not is_hidden:
            return []
        uses = [*self._traced(node, 1, "scale"), *self._traced(node, 2, "bias")]
        if not all(is_uniform(self._values(use)) for use in uses):
            return uses
        # Exporters fill in ones and zeros for a layer without weights, and for torch's GroupNorm.
        source = self._graph.producers.get(node.input[0])
        if node.op_type == "InstanceNormalization" and source and source.op_type == "Reshape":
            return []
        return [use for use in uses if use.tensor in self._initializers or not self._initializers]

    def _looked_up(self, node: NodeProto) -> Iterator[Use]:
        for use in self._traced(node, 0, "embedding", inputs_first=True):
            values = self._values(use)
            if values.ndim == 2 and not attributes(node).get("axis") and not _is_fixed(values):
                yield use

    def _spelled_out(self, node: NodeProto, position: int) -> list[Use]:
        """A bias or a normalisation's scale that has a node of its own."""
        if node.op_type == "Concat" or node.input[1 - position] not in self._stages:
            return []
        stage, origin = self._stages[node.input[1 - position]]
        is_hidden = node.output[0] in self._before_layer
        role: Role
        if node.op_type == "Mul" and stage in ("spread", "normalised") and is_hidden:
            role = "scale"
        elif (node.op_type == "Add" and stage == "product") or (
            stage == "scaled" and (node.op_type == "Add" or (node.op_type, position) == ("Sub", 0))
        ):
            role = "bias"
        else:
            return []
        uses = []
        for use in self._traced(node, position, role, follows=origin):
            values = self._values(use)
            if values.size == max(values.shape):
                fits = stage == "product" or values.size > 1
            else:  # such as a bias for each head of attention
                fits = is_hidden and not _is_fixed(values)
            if fits and (is_hidden or not _is_named_as_normaliser(use)):
                uses.append(use)
        return uses

    def _table(self, node: NodeProto, position: int) -> Iterator[Use]:
        """Learned positions, queries and class tokens: they join the tokens between two layers."""
        if node.op_type not in ("Add", "Concat") or node.output[0] not in self._before_layer:
            return
        is_hidden = bool(self._after_layer.intersection(node.input))
        for use in self._traced(node, position, "embedding", inputs_first=True):
            values = self._values(use)
            if values.ndim < 2 or values.shape[-1] == 1 or _is_fixed(values):
                continue
            is_table = node.op_type == "Concat" or values.size > values.shape[-1]
            if _LEARNED_NAME.search(use.tensor) or (
                is_hidden and is_table and not _is_mask(values)
            ):
                yield use

    def _stage_after(self, node: NodeProto, uses: list[Use]) -> tuple[_Stage, NodeProto] | None:
        operator, roles = node.op_type, {use.role for use in uses}
        before = [self._stages[name] for name in node.input if name in self._stages]
        stages = {stage for stage, _ in before}
        if operator in LAYERS - RECURRENT:
            return ("product", node) if roles == {"weight"} else None
        if operator in NORMALISATIONS:
            # tf2onnx writes a layer norm as a batch norm whose statistics it computes.
            has_stored_statistics = node.input[3:] and not self._is_activation(node.input[3])
            return None if uses or has_stored_statistics else ("normalised", node)
        if operator in RESHAPES | {"Transpose", "Expand"}:
            return self._stages.get(node.input[0])
        if operator == "ReduceL2" or (operator in ("Sqrt", "Pow") and "moment" in stages):
            return "spread", node
        if operator in REDUCTIONS or operator == "GlobalAveragePool":
            return "moment", node
        if operator == "Mul" and ("scale" in roles or "scaled" in stages):
            return "scaled", node
        computed = [name for name in node.input if self._is_activation(name)]
        has_only_statistics = len(before) == len(computed) or operator == "Where"
        if operator in _ADJUSTMENTS and has_only_statistics and stages in ({"moment"}, {"spread"}):
            return before[0]
        if operator in ("Div", "Mul") and "spread" in stages:
            return "normalised", node
        return None

    def _traced(
        self,
        layer: NodeProto,
        position: int,
        role: Role,
        inputs_first: bool = False,
        follows: NodeProto | None = None,
    ) -> Iterator[Use]:
        """The stored tensors behind one input of a layer."""
        graph = self._graph
        if position >= len(layer.input) or layer.input[position] in graph.varying:
            return
        waiting: list[tuple[tuple[NodeProto, int], ...]] = [((layer, position),)]
        seen = set()
        while waiting:
            path = waiting.pop()
            reader, index = path[-1]
            if (id(reader), index) in seen:
                continue
            seen.add((id(reader), index))
            name = reader.input[index]
            if name in graph.stored:
                use = Use(name, role, path, inputs_first, follows)
                if self._can_train(use):
                    yield use
            elif (node := graph.producers.get(name)) and name not in self._after_layer:
                if node.op_type in MOVES:
                    waiting += [(*path, (node, index)) for index in reversed(moved_inputs(node))]
                elif node.op_type in _ARITHMETIC and role != "embedding":
                    waiting += [(*path, (node, index)) for index in range(len(node.input))]

    def _can_train(self, use: Use) -> bool:
        tensor = self._graph.stored[use.tensor]
        if tensor.data_type not in FLOATS:
            if use.role == "weight" and len(tensor.dims) > 1 and not _is_mask(self._values(use)):
                raise InputError(
                    f"{describe(use.layer)} has the quantised weights {use.tensor}; "
                    "export the policy with floating-point weights"
                )
            return False
        between = {node.op_type for node, _ in use.path[1:]}
        if not between <= MOVES:
            return not _is_mask(self._values(use))
        if "Expand" in between:
            return prod(tensor.dims) > 1
        return len(tensor.dims) > 0 and prod(tensor.dims) > 0

    def _is_activation(self, name: str) -> bool:
        return name in self._graph.varying or name in self._after_layer

    def _values(self, use: Use) -> Array:
        return self._graph.array(use.tensor).astype(np.float32, copy=False)


def _is_named_as_normaliser(use: Use) -> bool:
    """After a last layer without a bias, only its name tells an offset from a bias."""
    reader, _ = use.path[-1]
    name = reader.output[0] if reader.op_type == "Identity" else use.tensor
    return bool(_NORMALISER_NAME.search(name)) and not name.endswith(("bias", "weight"))


def _is_mask(values: Array) -> bool:
    return is_uniform(values) or bool(np.isin(values, (0, 1)).all())


def _is_fixed(table: Array) -> bool:
    """Whether a table is an attention mask, or holds sinusoidal positions."""
    largest = np.abs(table).max()
    if not largest < _MASK_VALUE:
        return True
    # Each sine has its cosine, so the mean square along the features is a half.
    squares = (np.square(table).mean(axis) for axis in range(table.ndim))
    return largest <= 1 and any(np.allclose(mean, 0.5, atol=2e-3) for mean in squares)
