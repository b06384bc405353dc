"""A user's ONNX graph as a torch module."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from math import prod
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from covey.core.errors import InputError
from covey.core.model.graph.choice import TrainableGraph
from covey.core.model.graph.dense_layers import dense_layers
from covey.core.model.graph.feeding import Feeder
from covey.core.model.graph.interpreter import Interpreter, NodeCall
from covey.core.model.graph.program import Program, downstream
from covey.core.model.graph.structure import MOVES
from covey.core.model.graph.support import LAYERS
from covey.core.model.graph.unrolling import Fused, Records, Stepwise
from covey.core.policy.spec import GraphSpec, MlpSpec
from covey.core.values import Array

State: TypeAlias = tuple[Tensor, ...]
VALUES_AT_ONCE = 2**28  # more rows than fit in this run in parts, and again for the gradient
_SMALL_ENCODING = 2**16


class GraphModule(nn.Module):
    """Maps rows [batch, inputs] to outputs [batch, outputs], before the action limit and range.

    A row is the raw observation, and then the channel of each camera that the graph reads. The
    outputs are one action, a chunk of them, or a score for each choice. The parameters are the
    spec's tensors, in order; without `weights` they are as in its file. Raises `InputError` if the
    graph cannot train, or is too large.

        module = GraphModule(policy.architecture, policy.weights)
        outputs, state = module.sequence(inputs, module.initial_state(inputs.shape[1]))
    """

    def __init__(self, spec: GraphSpec, weights: Array | None = None, fuse: bool = True) -> None:
        super().__init__()
        graph = TrainableGraph(spec.require_file())
        self._adapters = graph.adapters(spec)
        self._names = [tensor.name for tensor in spec.tensors]
        start = {name: torch.from_numpy(graph.values(name)) for name in self._names}
        self.weight_sizes = [float(part.double().square().mean().sqrt()) for part in start.values()]
        self._frozen = {
            name: (start[name], torch.from_numpy(adapter.projection(spec.policy_sha256)))
            for name, adapter in self._adapters.items()
        }
        if weights is not None:
            tensors = [torch.tensor(part).float() for part in spec.by_name(weights).values()]
        elif spec.rank:
            tensors = [torch.zeros(tensor.shape) for tensor in spec.tensors]
        else:
            tensors = list(start.values())
        self.tensors = nn.ParameterList(tensors)
        self.dense_layers = dense_layers(graph, spec)

        self._feeder, self._state = Feeder(graph.file), graph.file.signature.state
        self._interpreter = Interpreter(graph.graph, self._feeder.zeros, start)
        self._action, self._fuse = graph.graph.outputs[0], fuse
        shapes = self._interpreter.shapes
        for part in self._state:
            if prod(shapes[part.output]) != prod(part.shape):
                raise InputError(f"the policy's {part.output} does not fit its {part.input}")
        self.inputs, self.outputs = self._feeder.width, prod(shapes[self._action])
        contract, self.output_scale = graph.file.contract, _output_scale(graph)
        self.chunk = 1 if contract.choices else max(1, self.outputs // len(contract.actuators))
        # The episode's steps between two of a sequence. State changes only when the graph runs.
        self.stride = (graph.file.signature.steps_between_runs or self.chunk) if self._state else 1
        self.values_per_row = max(1, self._interpreter.size)
        self.has_memory = bool(self._state or self._feeder.step_masks)
        self._rows_at_once = max(1, VALUES_AT_ONCE // self.values_per_row)
        self._given = [tensor.name for tensor in graph.file.signature.inputs]
        self._front = self._frozen_front(graph.graph.outputs)
        if self._front:
            self._given = self._front.wanted
        self._rest = self._unrolled()
        self._records: Records = None

    @property
    def is_fused(self) -> bool:
        """Whether its recurrent layers run through all the steps in one call."""
        return isinstance(self._rest, Fused)

    def initial_state(self, batch: int) -> State:
        """The state at an episode's start. If the graph reads the episode's step, that is last."""
        zeros = [self._feeder.zeros[part.input] for part in self._state]
        if self._feeder.step_masks:
            zeros.append(torch.tensor(0))
        return tuple(part.new_zeros(batch, *part.shape) for part in zeros)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.from_encoded(self.encode(inputs))

    def sequence(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """Outputs [steps, batch, outputs] for inputs [steps, batch, inputs], and the next state."""
        encoded = torch.unflatten(self.encode(inputs.flatten(0, 1)), 0, inputs.shape[:2])
        steps, batch, _ = encoded.shape
        if not steps or not batch:
            return self._no_outputs(steps, batch), state
        if steps * batch <= self._rows_at_once:
            return self._run(encoded, state)
        run, outputs = self._sparing_memory(), []
        for part in torch.split(encoded, max(1, self._rows_at_once // batch)):
            output, state = run(part, state)
            outputs.append(output)
        return torch.cat(outputs), state

    def halves(self) -> tuple[nn.Sequential, nn.Module]:
        """`encode` and `from_encoded` as modules. With memory, the first is empty."""
        if self.has_memory or not self._front:
            return nn.Sequential(), self
        return nn.Sequential(_Half(self, GraphModule.encode)), _Half(self, GraphModule.from_encoded)

    def encode(self, inputs: Tensor) -> Tensor:
        """Run the frozen layers at the front, such as a vision backbone, on rows [batch, inputs].

        If there are none, the result is `inputs`. It never depends on the trained weights.
        """
        if not self._front:
            return inputs
        if not len(inputs):
            return inputs.new_zeros(0, sum(self._widths()))
        encoded = []
        for rows in torch.split(inputs, self._rows_at_once):
            values = self._front(self._feeder(rows), self._interpreter.constants, len(rows))
            encoded.append(
                torch.cat([x.reshape(len(rows), -1).float() for x in values.values()], 1)
            )
        return torch.cat(encoded)

    def from_encoded(self, encoded: Tensor) -> Tensor:
        """As `forward`, for rows that `encode` gave."""
        if self.has_memory:
            raise InputError("this policy has memory, so it runs on sequences, not on single steps")
        if not len(encoded):
            return self._no_outputs(0)
        if len(encoded) <= self._rows_at_once:
            return self._run(encoded[None], ())[0][0]
        run, parts = self._sparing_memory(), torch.split(encoded, self._rows_at_once)
        return torch.cat([run(part[None], ())[0][0] for part in parts])

    @contextmanager
    def recording(self) -> Iterator[list[list[tuple[Tensor, Tensor]]]]:
        """Record each of `dense_layers`: a pair (inputs, outputs) for every time that it runs.

        These are [rows, ..., inputs] and [rows, ..., outputs], where a sequence's rows are
        [steps * batch]. A loss can be differentiated by the outputs. The lists are complete once
        the block has ended.
        """
        producers = {call.outputs[0]: call for call in self._interpreter.calls}
        calls = [producers[layer.product] for layer in self.dense_layers]
        records: list[list[tuple[Tensor, Tensor]]] = [[] for _ in calls]
        usual = self._rest
        self._rest, self._records = self._unrolled(calls), dict(zip(calls, records, strict=True))
        try:
            yield records
        finally:
            self._rest, self._records = usual, None
        for layer, pairs in zip(self.dense_layers, records, strict=True):
            if frozen := self._frozen.get(self._names[layer.weight]):
                pairs[:] = [(inputs @ frozen[1].T, outputs) for inputs, outputs in pairs]

    def _run(self, encoded: Tensor, state: State) -> tuple[Tensor, State]:
        steps, batch, _ = encoded.shape
        given, shared = self._decoded(encoded.flatten(0, 1)), self._shared()
        counter: State = ()
        if self._feeder.step_masks:
            numbers = (state[-1] + self.stride * torch.arange(steps)[:, None]).flatten()
            for name, mask in self._feeder.step_masks.items():
                if name in given:
                    placed = numbers.reshape(-1, *[1] * mask.ndim) * mask
                    given[name] = given[name] + placed.type_as(given[name])
            counter = (state[-1] + self.stride * steps,)
        if isinstance(self._rest, Program):
            action = self._rest(given, shared, steps * batch, records=self._records)[self._action]
            return action.reshape(steps, batch, -1).float(), counter
        named = {part.input: value for part, value in zip(self._state, state, strict=False)}
        action, following = self._rest(given, named, shared, steps * batch, steps, self._records)
        return action.reshape(steps, batch, -1).float(), (*following.values(), *counter)

    def _sparing_memory(self) -> Callable[[Tensor, State], tuple[Tensor, State]]:
        if self._records or not torch.is_grad_enabled():
            return self._run
        return lambda encoded, state: checkpoint(self._run, encoded, state, use_reentrant=False)

    def _no_outputs(self, *shape: int) -> Tensor:
        """An empty result that can still be differentiated."""
        first: Tensor = self.tensors[0]
        return first.flatten()[:0].reshape(*shape, self.outputs)

    def _shared(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = dict(zip(self._names, self.parameters(), strict=True))
        for name, (weight, projection) in self._frozen.items():
            change = weights[name] @ projection
            change = change.T if self._adapters[name].inputs_first else change
            weights[name] = weight + change.reshape(weight.shape)
        return self._interpreter.shared(weights)

    def _decoded(self, encoded: Tensor) -> dict[str, Tensor]:
        if not self._front:
            return self._feeder(encoded)
        shapes, dtypes = self._interpreter.shapes, self._interpreter.dtypes
        parts = zip(self._given, torch.split(encoded, self._widths(), dim=1), strict=True)
        return {name: x.reshape(len(x), *shapes[name]).to(dtypes[name]) for name, x in parts}

    def _widths(self) -> list[int]:
        return [prod(self._interpreter.shapes[name]) for name in self._given]

    def _frozen_front(self, outputs: list[str]) -> Program | None:
        """None if it has no layer, or if its results would take far more memory than the rows."""
        interpreter, masks = self._interpreter, self._feeder.step_masks
        changing = [*interpreter.trained, *masks, *(part.input for part in self._state)]
        later = downstream(interpreter.calls, changing)
        rest = [call for call in interpreter.calls if later.intersection(call.outputs)]
        read = [*outputs, *(name for call in rest for name in call.inputs)]
        fixed = (interpreter.varying - later).union(masks)
        front = Program(interpreter, self._given, [name for name in read if name in fixed])
        width = sum(prod(interpreter.shapes[name]) for name in front.wanted)
        has_layer = any(call.operator in LAYERS for call in front.calls)
        return front if has_layer and width <= max(2 * self.inputs, _SMALL_ENCODING) else None

    def _unrolled(self, watched: Collection[NodeCall] = ()) -> Program | Fused | Stepwise:
        if not self._state:
            return Program(self._interpreter, self._given, [self._action], watched=watched)
        parts = self._interpreter, self._given, self._action, self._state, watched
        fused = Fused.if_possible(*parts) if self._fuse else None
        return fused or Stepwise(*parts)


class _Half(nn.Module):
    def __init__(self, whole: GraphModule, method: Callable[[GraphModule, Tensor], Tensor]) -> None:
        super().__init__()
        self.whole, self._method = whole, method

    def forward(self, inputs: Tensor) -> Tensor:
        return self._method(self.whole, inputs)


def _output_scale(graph: TrainableGraph) -> float:
    """The unit of its actions: that of Covey's header, or a frozen factor after its last layer."""
    if isinstance(architecture := graph.file.header.architecture, MlpSpec):
        return architecture.output_scale
    name, frozen = graph.graph.outputs[0], graph.graph.stored.keys() - graph.weights.keys()
    while (node := graph.graph.producers.get(name)) and node.op_type in MOVES | {"Add", "Mul"}:
        if node.op_type == "Mul" and (factors := frozen.intersection(node.input)):
            return float(np.sqrt(np.square(graph.values(min(factors))).mean())) or 1.0
        name = next((given for given in node.input if given in graph.graph.varying), "")
    return 1.0
