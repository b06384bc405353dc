"""Train a recurrent policy on unbroken windows of an episode (truncated backpropagation).

The state at a window's start comes from running that episode from its beginning, without gradient.
So a gradient depends on one episode and the public weights alone, as it does for any other policy.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.model.graph.module import GraphModule
from covey.core.values import Array


@dataclass(frozen=True)
class Window:
    start: int
    stop: int  # the step after its last example


def choose_windows(steps: Array, length: int, examples: int) -> list[Window]:
    """Evenly spaced windows that do not overlap, enough of them for about so many examples.

    `steps` are those that have an example. A window ends with one, so that the gradient of even
    the first moments of a takeover reaches the steps that led to it.
    """
    ordered, windows, counts = np.unique(steps), [], []
    while len(ordered):
        stop = int(ordered[-1]) + 1
        first = int(ordered.searchsorted(stop - length))
        windows.append(Window(max(stop - length, 0), stop))
        counts.append(len(ordered) - first)
        ordered = ordered[:first]
    wanted = min(len(windows), math.ceil(examples / np.mean(counts))) if windows else 0
    middles = (np.arange(wanted) + 0.5) * len(windows) / max(wanted, 1)
    return [windows[int(index)] for index in middles[::-1]]


class WindowedModule(nn.Module):
    """Maps one episode's example inputs to outputs, each with the state that its step had.

    `history` holds the inputs of every step up to the last window's end, and `steps` the step of
    each example. The steps between windows are read `block` at a time.
    """

    def __init__(
        self, module: GraphModule, history: Array, windows: list[Window], steps: Array, block: int
    ) -> None:
        super().__init__()
        self.module, self._history, self._windows = module, history, windows
        self._steps, self._block = steps, block

    def forward(self, inputs: Tensor) -> Tensor:
        state, reached, outputs, order = self.module.initial_state(1), 0, [], []
        for window in self._windows:
            with torch.no_grad():
                for start in range(reached, window.start, self._block):
                    skipped = self._read(start, min(start + self._block, window.start))
                    _, state = self.module.sequence(skipped[:, None], state)
            rows = np.flatnonzero((self._steps >= window.start) & (self._steps < window.stop))
            places = torch.from_numpy(self._steps[rows] - window.start)
            seen = self._read(window.start, window.stop).index_copy(0, places, inputs[rows])
            window_outputs, state = self.module.sequence(seen[:, None], state)
            state, reached = tuple(tensor.detach() for tensor in state), window.stop
            outputs.append(window_outputs[places, 0])
            order.append(rows)
        return torch.cat(outputs)[np.concatenate(order).argsort()]

    def _read(self, start: int, stop: int) -> Tensor:
        return torch.tensor(self._history[start:stop], dtype=torch.float32)
