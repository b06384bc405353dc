"""LSTM, GRU and plain RNN layers: by torch's fused kernels where it has one, else step by step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

from covey.core.model.graph.operators import elementwise
from covey.core.model.graph.operators.tensors import Operators
from covey.core.model.graph.support import ACTIVATIONS

_State: TypeAlias = Sequence[Tensor]
_Activation: TypeAlias = Callable[[Tensor], Tensor]
_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Its gates are in ONNX's order: i, o, f, c, or z, r, h."""

    weight: Tensor
    recurrence: Tensor
    bias: Tensor
    recurrence_bias: Tensor
    peepholes: Tensor | None
    activations: list[_Activation]
    is_usual: bool  # it has the default activations, and no clip

    def in_torch_order(self, gates: list[int]) -> list[Tensor]:
        parts = self.weight, self.recurrence, self.bias, self.recurrence_bias
        order = torch.arange(len(self.bias)).reshape(len(gates), -1)[gates].flatten()
        return [part.index_select(0, order) for part in parts]


def _fused(kernel: Callable[..., Any], x: Tensor, state: Any, weights: list[Tensor]) -> Any:
    has_biases, layers, dropout, bidirectional, batch_first = True, 1, 0.0, False, False
    training = torch.is_grad_enabled()
    return kernel(
        x, state, weights, has_biases, layers, dropout, training, bidirectional, batch_first
    )


def _lstm(cell: _Cell, x: Tensor, state: _State, input_forget: int = 0) -> _State:
    h, c = state
    if cell.is_usual and cell.peepholes is None and not input_forget:
        initial = h[None].contiguous(), c[None].contiguous()
        y, h, c = _fused(torch.lstm, x, initial, cell.in_torch_order([0, 2, 3, 1]))
        return y, h[0], c[0]
    gate, candidate, output = cell.activations
    peepholes = torch.zeros(3, 1) if cell.peepholes is None else cell.peepholes.reshape(3, -1)
    history = []
    for projected in linear(x, cell.weight, cell.bias + cell.recurrence_bias).unbind():
        i, o, f, new = (projected + linear(h, cell.recurrence)).chunk(4, dim=1)
        i = gate(i + peepholes[0] * c)
        f = 1 - i if input_forget else gate(f + peepholes[2] * c)
        c = f * c + i * candidate(new)
        h = gate(o + peepholes[1] * c) * output(c)
        history.append(h)
    return torch.stack(history), h, c


def _gru(cell: _Cell, x: Tensor, state: _State, linear_before_reset: int = 0) -> _State:
    (h,) = state
    if cell.is_usual and linear_before_reset:
        y, h = _fused(torch.gru, x, h[None], cell.in_torch_order([1, 0, 2]))
        return y, h[0]
    gate, candidate = cell.activations
    sizes = [2 * h.shape[1], h.shape[1]]
    gates_weight, new_weight = torch.split(cell.recurrence, sizes)
    gates_bias, new_bias = torch.split(cell.recurrence_bias, sizes)
    history = []
    for projected in linear(x, cell.weight, cell.bias).unbind():
        gates, new = torch.split(projected, sizes, dim=1)
        keep, reset = gate(gates + linear(h, gates_weight, gates_bias)).chunk(2, dim=1)
        if linear_before_reset:
            new = new + reset * linear(h, new_weight, new_bias)
        else:
            new = new + linear(reset * h, new_weight, new_bias)
        h = torch.lerp(candidate(new), h, keep)
        history.append(h)
    return torch.stack(history), h


def _rnn(cell: _Cell, x: Tensor, state: _State) -> _State:
    (h,) = state
    history = []
    for projected in linear(x, cell.weight, cell.bias + cell.recurrence_bias).unbind():
        h = cell.activations[0](projected + linear(h, cell.recurrence))
        history.append(h)
    return torch.stack(history), h


def _activations(names: list[str], alphas: list[float], betas: list[float]) -> list[_Activation]:
    known = {name.lower(): name for name in ACTIVATIONS}
    values, functions = {"alpha": list(alphas), "beta": list(betas)}, []
    for given in names:
        name = known[given.lower()]
        options = {key: values[key].pop(0) for key in ACTIVATIONS[name] if values[key]}
        functions.append(partial(elementwise.OPERATORS[name], **options))
    return list(functions)


def _clipped(activation: _Activation, limit: float) -> _Activation:
    return lambda x: activation(x.clamp(-limit, limit))


def _layer(
    operator: str,
    run: Callable[..., _State],
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: list[int] | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    **cell_options: int,
) -> tuple[Tensor, ...]:
    if any(length != len(x) for length in lengths or ()):
        raise ValueError("sequences of different lengths are not implemented")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    usual, (_, gates, hidden) = _USUAL[operator], recurrence.shape
    if hidden_size not in (None, hidden) or len(weight) != len(backwards):
        raise ValueError("its weights do not fit its hidden_size and direction")
    names = activations or usual * len(backwards)
    functions = _activations(names, activation_alpha or [], activation_beta or [])
    initial = [initial_h, initial_c] if operator == "LSTM" else [initial_h]
    results = []
    for index, is_backwards in enumerate(backwards):
        own = slice(index * len(usual), (index + 1) * len(usual))
        chosen = functions[own]
        if clip is not None:  # an LSTM's last activation takes its cell state, which is not clipped
            chosen[:2] = [_clipped(function, clip) for function in chosen[:2]]
        biases = x.new_zeros(2, gates) if bias is None else bias[index].reshape(2, gates)
        cell = _Cell(
            weight[index],
            recurrence[index],
            biases[0],
            biases[1],
            None if peepholes is None else peepholes[index],
            chosen,
            is_usual=names[own] == usual and clip is None,
        )
        state = [
            x.new_zeros(x.shape[1], hidden) if part is None else part[index] for part in initial
        ]
        y, *last = run(cell, x.flip(0) if is_backwards else x, state, **cell_options)
        results.append((y.flip(0) if is_backwards else y, *last))
    sequences, *states = zip(*results, strict=True)
    return torch.stack(sequences, dim=1), *(torch.stack(parts) for parts in states)


OPERATORS: Operators = {
    "GRU": partial(_layer, "GRU", _gru),
    "LSTM": partial(_layer, "LSTM", _lstm),
    "RNN": partial(_layer, "RNN", _rnn),
}
