"""Give each layer its own copy of a weight that an exporter stored once for several.

Exporters merge equal tensors, such as zero biases and the ones of normalisation layers. Trained as
one, these would move together, and would move a normaliser that had the same values. A weight of
varied values that several layers read under one name was tied by its author, and stays tied.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import count

import onnx
from onnx import NodeProto, TensorProto

from covey.core.errors import InputError
from covey.core.model.graph.layers import Use, is_uniform, weight_uses
from covey.core.model.graph.structure import ParsedPolicy, PrunedGraph, values_read

MAX_COPIED_BYTES = 2**30


def untied(file: ParsedPolicy) -> tuple[PrunedGraph, list[Use]]:
    """Edit `file.model` so that training one weight changes nothing else. It computes the same."""
    graph = file.graph()
    uses, editor = weight_uses(graph), _Editor(file.model.graph)
    if _store_aliases(graph, uses, editor):
        graph = file.graph()
        uses = weight_uses(graph)
    if _copy_shared(graph, uses, editor):
        graph = file.graph()
        uses = weight_uses(graph)
    return graph, uses


class _Editor:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._copied_bytes = graph, 0
        self._names = {name for node in graph.node for name in node.output}
        self._names |= {tensor.name for tensor in graph.initializer}

    def new_name(self, name: str) -> str:
        names = (f"{name}_{number}" for number in count(2))
        unused = next(name for name in names if name not in self._names)
        self._names.add(unused)
        return unused

    def store(self, tensor: TensorProto, name: str) -> None:
        self._copied_bytes += tensor.ByteSize()
        if self._copied_bytes > MAX_COPIED_BYTES:
            raise InputError("its layers share too many weights to train them separately")
        copy = self._graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name

    def repeat(self, node: NodeProto, output: str) -> tuple[NodeProto, str]:
        """A second node like this one, just before it, and its name for `output`."""
        position = list(self._graph.node).index(node)
        self._graph.node.insert(position, node)
        copy = self._graph.node[position]
        copy.output[:] = [self.new_name(name) for name in node.output]
        copy.name = copy.output[0]
        return copy, copy.output[list(node.output).index(output)]


def _store_aliases(graph: PrunedGraph, uses: list[Use], editor: _Editor) -> bool:
    """torch's tracing exporter keeps the name of a merged weight, as an Identity of the other."""
    weights, readers = {use.tensor for use in uses}, _readers(graph)
    aliases = [
        (node, name)
        for name in sorted(weights)
        for node, _ in readers[name]
        if node.op_type == "Identity" and len(readers[name]) > 1
    ]
    for node, name in aliases:
        editor.store(graph.stored[name], node.output[0])
    for node, _ in aliases:
        graph.model.graph.node.remove(node)
    return bool(aliases)


def _copy_shared(graph: PrunedGraph, uses: list[Use], editor: _Editor) -> bool:
    readers, on_path = _readers(graph), {id(node) for node in graph.nodes}
    trained = {(id(node), position) for use in uses for node, position in use.path}
    uniform = {name: is_uniform(graph.array(name)) for name in {use.tensor for use in uses}}
    is_merged: dict[str, bool] = {}
    for use in uses:
        for node, position in use.path:
            name = node.input[position]
            is_merged[name] = is_merged.get(name, True) and uniform[use.tensor]

    def group(name: str, node: NodeProto, position: int) -> Hashable:
        if (id(node), position) not in trained:
            return "frozen" if is_merged[name] or id(node) in on_path else "tied"
        if is_merged[name] and node.op_type != "Slice":  # slices are parts of one weight
            return id(node), position
        return "tied"

    edited = False
    computed = [name for node in reversed(graph.nodes) for name in node.output]
    for name in filter(is_merged.__contains__, [*computed, *graph.stored]):
        groups = defaultdict(list)
        for node, position in readers[name]:
            groups[group(name, node, position)].append((node, position))
        keys = sorted(groups, key=lambda key: key == "frozen")
        for key in keys[1:]:
            if name in graph.stored:
                editor.store(graph.stored[name], copy := editor.new_name(name))
            else:
                source = graph.producers[name]
                repeated, copy = editor.repeat(source, name)
                on_path.add(id(repeated))
                for position, read in enumerate(repeated.input):
                    readers[read].append((repeated, position))
                    if key != "frozen" and (id(source), position) in trained:
                        trained.add((id(repeated), position))
            for node, position in groups[key]:
                node.input[position] = copy
            edited = True
    return edited


def _readers(graph: PrunedGraph) -> dict[str, list[tuple[NodeProto, int]]]:
    """The nodes that read each value, with those that only feed unused outputs."""
    readers = defaultdict(list)
    for node in graph.model.graph.node:
        for position, name in enumerate(node.input):
            if name in values_read(node):
                readers[name].append((node, position))
    return readers
