"""Run part of a graph for many rows at once. A row is one robot at one step.

The graph itself only ever sees one row, through `torch.vmap`. So it takes batches even if its batch
size is fixed, and no row can affect another, whatever the graph does along its first axis.
`vmap` costs as much as a small layer, so it is left out where broadcasting does the same.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from covey.core.model.graph.interpreter import Interpreter, NodeCall
from covey.core.model.graph.operators import elementwise
from covey.core.model.graph.structure import RECURRENT

INITIAL_STATE = slice(5, 7)  # of a recurrent node's inputs


class Program:
    """The calls that compute `wanted` from `given`. Each of these values has rows as a first axis.

    The recurrent calls in `carried` run through time: the rows are then [steps * robots], and their
    initial state, like the LSTM's last cell state, has a row for each robot only. The outputs of
    the calls in `watched` are the very tensors that later calls read, so they have gradients.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        given: Collection[str],
        wanted: Iterable[str],
        carried: Collection[NodeCall] = (),
        watched: Collection[NodeCall] = (),
    ) -> None:
        self.wanted = list(dict.fromkeys(wanted))
        self._carried, self._watched = set(carried), set(watched)
        self.calls = needed_calls(interpreter.calls, given, self.wanted)
        self._stages: list[_Stage] = []
        later = set(self.wanted)
        for _, group in groupby(reversed(self.calls), self._alone):
            self._stages.insert(0, stage := _Stage(list(group)[::-1], later, interpreter))
            later = later | set(stage.inputs)
        self.inputs = [name for name in given if name in later]

    def __call__(
        self,
        given: Mapping[str, Tensor],
        shared: Mapping[str, Tensor],
        rows: int,
        steps: int = 1,
        records: Mapping[NodeCall, list[tuple[Tensor, Tensor]]] | None = None,
    ) -> dict[str, Tensor]:
        values = dict(given)
        for stage in self._stages:
            call = stage.calls[0]
            if call.operator in RECURRENT:
                values |= _recur(call, values, shared, rows, steps if call in self._carried else 1)
            else:
                values |= stage.run(values, shared)
            if records and call in self._watched:
                records[call].append((values[call.inputs[0]], values[call.outputs[0]]))
        return {name: _with_rows(name, values, shared, rows) for name in self.wanted}

    def _alone(self, call: NodeCall) -> NodeCall | None:
        return call if call.operator in RECURRENT or call in self._watched else None


def needed_calls(
    calls: Sequence[NodeCall], given: Collection[str], wanted: Iterable[str]
) -> list[NodeCall]:
    missing, needed = set(wanted).difference(given), []
    for call in reversed(calls):
        if missing.intersection(call.outputs):
            needed.append(call)
            missing.update(name for name in call.inputs if name and name not in given)
    return needed[::-1]


def downstream(calls: Sequence[NodeCall], names: Iterable[str]) -> set[str]:
    """These names, and those of all the values that depend on them."""
    reached = set(names)
    for call in calls:
        if reached.intersection(call.inputs):
            reached.update(filter(None, call.outputs))
    return reached


class _Stage:
    """Calls that run under one `vmap`."""

    def __init__(self, calls: list[NodeCall], later: set[str], interpreter: Interpreter) -> None:
        self.calls, varying = calls, interpreter.varying
        self._broadcasts = all(_broadcasts(call, interpreter) for call in calls)
        computed = dict.fromkeys(name for call in calls for name in call.outputs if name)
        last_reader = {name: call for call in calls for name in call.inputs if name}
        outside = [name for name in last_reader if name not in computed]
        self.inputs = [name for name in outside if name in varying]
        self._shared = [name for name in outside if name not in varying]
        self._outputs = [name for name in computed if name in later]
        self._spent: dict[NodeCall, list[str]] = {call: [] for call in calls}
        for name, call in last_reader.items():
            if name not in later:
                self._spent[call].append(name)

    def run(self, given: Mapping[str, Tensor], shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def one_row(*inputs: Tensor) -> tuple[Tensor, ...]:
            values = {name: shared[name] for name in self._shared}
            values.update(zip(self.inputs, inputs, strict=True))
            for call, spent in self._spent.items():
                call.run(values)
                for name in spent:
                    del values[name]
            return tuple(values[name] for name in self._outputs)

        all_rows = one_row if self._broadcasts else torch.vmap(one_row)
        outputs = all_rows(*(given[name] for name in self.inputs))
        return dict(zip(self._outputs, outputs, strict=True))


def _broadcasts(call: NodeCall, interpreter: Interpreter) -> bool:
    """Whether a call treats each row alone, if its varying inputs get a further first axis."""
    shapes = interpreter.shapes
    varying = [name for name in call.inputs if name in interpreter.varying]
    if call.operator in ("Gemm", "MatMul"):
        is_layer = varying == [call.inputs[0]] and len(shapes[call.inputs[1]]) == 2
        return is_layer and not call.function.keywords.get("trans_a")
    rank = len(shapes.get(call.outputs[0], ()))
    is_elementwise = call.operator in elementwise.OPERATORS or call.operator in ("Cast", "Identity")
    return is_elementwise and rank > 0 and all(len(shapes[name]) == rank for name in varying)


def _with_rows(
    name: str, values: Mapping[str, Tensor], shared: Mapping[str, Tensor], rows: int
) -> Tensor:
    return values[name] if name in values else shared[name].expand(rows, *shared[name].shape)


def _recur(
    call: NodeCall,
    values: Mapping[str, Tensor],
    shared: Mapping[str, Tensor],
    rows: int,
    steps: int,
) -> dict[str, Tensor]:
    """torch's fused kernels do not work under `vmap`, so the robots join the node's own batch."""
    robots = rows // steps
    x = _with_rows(call.inputs[0], values, shared, rows)
    _, length, batch, features = x.shape
    x = x.reshape(steps, robots, length, batch, features).transpose(1, 2)
    own = {name: shared[name] for name in call.inputs if name in shared}
    arguments = call.arguments({**dict.fromkeys(call.inputs, x), **own})
    arguments[0] = x.reshape(steps * length, robots * batch, features)
    for position, name in list(enumerate(call.inputs))[INITIAL_STATE]:
        if name:
            state = _with_rows(name, values, shared, robots)
            arguments[position] = state.transpose(0, 1).flatten(1, 2)
    arguments[4:5] = [None] * len(arguments[4:5])  # the lengths are known to be full
    y, *last = call.function(*arguments)
    y = y.reshape(steps, length, -1, robots, batch, y.shape[-1]).movedim(3, 1).flatten(0, 1)
    last = [state.unflatten(1, (robots, batch)).transpose(0, 1) for state in last]
    if steps > 1:
        last[0] = y[:, -1]
    return {name: value for name, value in zip(call.outputs, [y, *last], strict=False) if name}
