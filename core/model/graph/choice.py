"""Which weights of a policy's graph can train, and which of them a user chose. Needs no torch."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

import numpy as np
from onnx import NodeProto

from covey.core.errors import InputError
from covey.core.model.graph.adapters import Adapter
from covey.core.model.graph.layers import Role, Use
from covey.core.model.graph.sharing import untied
from covey.core.model.graph.structure import RECURRENT, ParsedPolicy
from covey.core.model.graph.support import obstacles
from covey.core.policy.spec import MAX_PARAMETERS, GraphSpec, Trainable, TrainedTensor
from covey.core.values import Array, sha256

_MOST_LISTED = 40
_SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True)
class Weight:
    """A tensor that can train."""

    name: str
    shape: tuple[int, ...]
    uses: tuple[Use, ...]

    @property
    def role(self) -> Role:
        return self.uses[0].role

    @property
    def layers(self) -> list[str]:
        """The names of the nodes that take it."""
        return list(dict.fromkeys(use.layer.name for use in self.uses if use.layer.name))

    @property
    def aliases(self) -> list[str]:
        """All that a pattern may match: its name, its nodes' names, and its name in torch."""
        suffix = "bias" if self.role == "bias" else "weight"
        modules = filter(None, (_module_path(use.layer) for use in self.uses))
        return [self.name, *self.layers, *(f"{module}.{suffix}" for module in modules)]

    def adapter(self, rank: int) -> Adapter | None:
        """None for a bias, a scale or any other vector."""
        use, shape = self.uses[0], self.shape
        if use.role in ("bias", "scale") or (
            prod(shape) == max(shape, default=1) and len(shape) != 2
        ):
            return None
        if use.layer.op_type in ("Conv", "ConvTranspose"):
            return Adapter(self.name, shape, prod(shape[1:]), False, rank)
        if use.layer.op_type not in RECURRENT and use.is_stored_inputs_first:
            return Adapter(self.name, shape, prod(shape[:-1]), True, rank)
        return Adapter(self.name, shape, shape[-1], False, rank)


class TrainableGraph:
    """A policy's graph and its weights. Raises `InputError` if it cannot train."""

    def __init__(self, data: bytes) -> None:
        self.file = ParsedPolicy.parse(data)
        if faults := obstacles(self.file.graph()):
            raise InputError(
                f"this policy can be released but not trained, because of {', '.join(faults)}; "
                "export it without them"
            )
        self.graph, uses = untied(self.file)
        grouped: dict[str, list[Use]] = {}
        for use in uses:
            grouped.setdefault(use.tensor, []).append(use)
        self.weights = {
            name: Weight(name, tuple(self.graph.stored[name].dims), tuple(group))
            for name, group in grouped.items()
        }
        if not self.weights:
            raise InputError(
                "this policy can be released but not trained, because no gradient leads from its "
                "action to a layer's weights; export the scores, or the action before any rounding"
            )

    def values(self, name: str) -> Array:
        return self.graph.array(name).astype(np.float32)

    def chosen(self, trainable: Trainable) -> tuple[TrainedTensor, ...]:
        names: set[str] = set()
        for pattern in trainable.weights:
            names.update(self._matching(pattern))
        tensors = [
            tensor
            for name, weight in self.weights.items()
            if name in names and (tensor := _trained_tensor(weight, trainable.rank))
        ]
        if not tensors:
            raise InputError("adapters are for matrices, and none was chosen; leave out the rank")
        if (size := sum(prod(tensor.shape) for tensor in tensors)) > MAX_PARAMETERS:
            remedy = "a lower `rank`" if trainable.rank else "adapters with a `rank`"
            raise InputError(
                f"{size:,} parameters would train, and the limit is {MAX_PARAMETERS:,}; "
                f"choose fewer with patterns in `weights`, or train {remedy}"
            )
        return tuple(tensors)

    def adapters(self, spec: GraphSpec) -> dict[str, Adapter]:
        """Those of a spec, by name. Raises `InputError` unless the spec fits this graph."""
        adapters = {}
        for tensor in spec.tensors:
            weight = self.weights.get(tensor.name)
            if not weight or _trained_tensor(weight, spec.rank) != tensor:
                raise InputError(f"the policy has no weight {tensor.name} of shape {tensor.shape}")
            if spec.rank and (adapter := weight.adapter(spec.rank)):
                adapters[tensor.name] = adapter
        return adapters

    def _matching(self, pattern: str) -> list[str]:
        names = [
            name
            for name, weight in self.weights.items()
            if any(alias == pattern or fnmatchcase(alias, pattern) for alias in weight.aliases)
        ]
        if names:
            return names
        listed = [_label(weight) for weight in self.weights.values()]
        if len(listed) > _MOST_LISTED:
            half = _MOST_LISTED // 2
            listed[half:-half] = [f"{len(listed) - _MOST_LISTED} more"]
        raise InputError(
            f"no weight that can train matches {pattern}; there are {', '.join(listed)}"
        )


def trainable_weights(data: bytes) -> list[Weight]:
    """The tensors of a policy's file that can train. Raises `InputError` if the graph cannot."""
    return list(TrainableGraph(data).weights.values())


def why_untrainable(data: bytes) -> str | None:
    """The reason why a policy's file cannot train, or None if it can."""
    try:
        TrainableGraph(data)
    except InputError as error:
        return str(error)
    return None


def graph_spec(data: bytes, trainable: Trainable) -> tuple[GraphSpec, Array]:
    """Describe what trains in a policy's file, and give its flat weights."""
    graph = TrainableGraph(data)
    tensors = graph.chosen(trainable)
    spec = GraphSpec(policy_sha256=sha256(data), tensors=tensors, rank=trainable.rank, file=data)
    if spec.rank:
        return spec, np.zeros(spec.parameters, np.float32)
    return spec, np.concatenate([graph.values(tensor.name).ravel() for tensor in tensors])


def _trained_tensor(weight: Weight, rank: int | None) -> TrainedTensor | None:
    if not rank:
        return TrainedTensor(name=weight.name, shape=weight.shape)
    adapter = weight.adapter(rank)
    return TrainedTensor(name=weight.name, shape=adapter.shape) if adapter else None


def _label(weight: Weight) -> str:
    if weight.name.endswith(("weight", "bias")) or len(weight.aliases) == 1:
        return weight.name
    return f"{weight.name} ({weight.aliases[-1]})"


def _module_path(node: NodeProto) -> str:
    """The torch module that a node came from, such as `actor.0`, if its exporter says so."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES:
            scopes: list[str] = re.findall("'([^']*)'", entry.value)
            return scopes[-2] if len(scopes) > 1 else ""
    if not node.name.startswith("/"):
        return ""
    path: list[str] = []
    for scope in node.name.split("/")[1:-1]:  # as in /actor/actor.0/Gemm
        if path and scope.startswith(f"{path[-1]}."):
            path.pop()
        path.append(scope)
    return ".".join(path)
