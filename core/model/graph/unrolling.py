"""Run a graph with state over many steps. The rows are [steps * robots], one step after another."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Self, TypeAlias

import torch
from torch import Tensor

from covey.core.model.graph.interpreter import Interpreter, NodeCall
from covey.core.model.graph.program import INITIAL_STATE, Program, downstream, needed_calls
from covey.core.model.graph.structure import MOVES, RECURRENT
from covey.core.policy.signature import RecurrentState

Values: TypeAlias = Mapping[str, Tensor]
Records: TypeAlias = Mapping[NodeCall, list[tuple[Tensor, Tensor]]] | None
_EXACT_IN_FLOAT32 = 2**24


class Stepwise:
    """Works for any graph. Only the calls between the state's input and its output run by steps."""

    def __init__(
        self,
        interpreter: Interpreter,
        given: Collection[str],
        action: str,
        state: Sequence[RecurrentState],
        watched: Collection[NodeCall] = (),
    ) -> None:
        self._action, self._state = action, state
        inputs, outputs = [part.input for part in state], [part.output for part in state]
        calls = needed_calls(interpreter.calls, given, [action, *outputs])
        remembering = downstream(calls, inputs)
        cycle = needed_calls(calls, interpreter.varying - remembering, outputs)
        looped = [*inputs, *(name for call in cycle for name in call.outputs if name)]
        read = [*outputs, *(name for call in cycle for name in call.inputs)]
        early = [name for name in read if name in interpreter.varying and name not in remembering]
        self._before = Program(interpreter, given, early, watched=watched)
        known = list(dict.fromkeys([*given, *early, *looped]))
        self._after = Program(interpreter, known, [action], watched=watched)
        self._kept = [name for name in self._after.inputs if name in looped]
        self._step = Program(interpreter, early + inputs, outputs + self._kept, watched=watched)

    def __call__(
        self, given: Values, state: Values, shared: Values, rows: int, steps: int, records: Records
    ) -> tuple[Tensor, Values]:
        early = self._before(given, shared, rows, records=records)
        parts = {name: value.chunk(steps) for name, value in early.items()}
        history = []
        for step in range(steps):
            values = {name: chunks[step] for name, chunks in parts.items()} | dict(state)
            values = self._step(values, shared, rows // steps, records=records)
            history.append([values[name] for name in self._kept])
            state = _following(self._state, state, values)
        kept = dict(zip(self._kept, map(torch.cat, zip(*history, strict=True)), strict=True))
        values = self._after({**given, **early, **kept}, shared, rows, records=records)
        return values[self._action], state


class Fused:
    """For a graph whose state goes straight into recurrent nodes, and straight out of them.

    Each of those nodes then runs once through all the steps, and every other node once on all rows.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        given: Collection[str],
        action: str,
        state: Sequence[RecurrentState],
        carried: Sequence[NodeCall],
        watched: Collection[NodeCall],
    ) -> None:
        self._action, self._state = action, state
        initial = [name for call in carried for name in call.inputs[INITIAL_STATE]]
        final = [name for call in carried for name in call.outputs if name]
        self._unpack = Program(interpreter, [part.input for part in state], initial)
        self._pack = Program(interpreter, final, [part.output for part in state])
        wanted = [action, *self._pack.inputs]
        self._body = Program(interpreter, [*given, *initial], wanted, carried, watched)

    @classmethod
    def if_possible(
        cls,
        interpreter: Interpreter,
        given: Collection[str],
        action: str,
        state: Sequence[RecurrentState],
        watched: Collection[NodeCall] = (),
    ) -> Self | None:
        calls, inputs = interpreter.calls, [part.input for part in state]
        moved = _moved(interpreter, inputs)
        carried = [
            call
            for call in calls
            if call.operator in RECURRENT and moved.intersection(call.inputs[INITIAL_STATE])
        ]
        final = [name for call in carried for name in call.outputs if name]
        if not carried or not all(_runs_forward_from(call, moved) for call in carried):
            return None
        if not _moved(interpreter, final).issuperset(part.output for part in state):
            return None
        # Between the steps, the fused kernel gives neither the state before nor the cell state.
        hidden = moved.union(name for call in carried for name in call.outputs[2:] if name)
        body = needed_calls(calls, [*given, *moved], [action, *final])
        read = [name for call in body for name in call.inputs[: 5 if call in carried else None]]
        if hidden.intersection([action, *read]):
            return None
        fused = cls(interpreter, given, action, state, carried, watched)
        return fused if fused._returns_state_to_its_node(interpreter, carried) else None

    def __call__(
        self, given: Values, state: Values, shared: Values, rows: int, steps: int, records: Records
    ) -> tuple[Tensor, Values]:
        robots = rows // steps
        initial = self._unpack(state, shared, robots)
        values = self._body({**given, **initial}, shared, rows, steps, records)
        last = {name: values[name][-robots:] for name in self._pack.inputs}
        following = _following(self._state, state, self._pack(last, shared, robots))
        return values[self._action], following

    def _returns_state_to_its_node(
        self, interpreter: Interpreter, carried: Sequence[NodeCall]
    ) -> bool:
        """Number the state's values, and let each node pass its own on unchanged."""
        shapes = {part.input: (1, *part.shape) for part in self._state}
        sizes = [prod(shape) for shape in shapes.values()]
        if sum(sizes) > _EXACT_IN_FLOAT32:
            return False
        numbers = torch.split(torch.arange(1.0, sum(sizes) + 1), sizes)
        state = {name: x.reshape(shapes[name]) for name, x in zip(shapes, numbers, strict=True)}
        initial, taken = self._unpack(state, interpreter.constants, 1), 0
        final: dict[str, Tensor] = {}
        for call in carried:
            parts = [initial[name] for name in call.inputs[INITIAL_STATE]]
            taken += sum(part.numel() for part in parts)
            length = interpreter.shapes[call.inputs[0]][0]
            earlier = parts[0].new_zeros(1, length - 1, *parts[0].shape[1:])
            sequence = torch.cat([earlier, parts[0][:, None]], dim=1)
            final |= dict(zip(call.outputs, [sequence, *parts], strict=False))
        following = _following(self._state, state, self._pack(final, interpreter.constants, 1))
        return taken == sum(sizes) and all(following[name].equal(state[name]) for name in state)


def _moved(interpreter: Interpreter, names: Collection[str]) -> set[str]:
    """These values, and all that are only rearranged from them and from constants."""
    moved = set(names)
    for call in interpreter.calls:
        read = {name for name in call.inputs if name and name not in interpreter.constants}
        is_lookup = call.operator == "Gather" and call.inputs[1] in read
        if call.operator in MOVES and read <= moved and not is_lookup:
            moved.update(call.outputs)
    return moved


def _runs_forward_from(call: NodeCall, state: set[str]) -> bool:
    initial = call.inputs[INITIAL_STATE]
    is_whole = len(initial) == (2 if call.operator == "LSTM" else 1) and state.issuperset(initial)
    return is_whole and call.function.keywords.get("direction", "forward") == "forward"


def _following(parts: Sequence[RecurrentState], state: Values, outputs: Values) -> Values:
    return {
        part.input: outputs[part.output].reshape_as(state[part.input]).type_as(state[part.input])
        for part in parts
    }
