"""A policy's inputs at some steps of an episode, read only when they are used."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.core.values import Array


class InputRows:
    """Stands for an array [steps, inputs] of channels side by side. Indexing it gives an array.

    A camera's channel is decoded on demand, and all its rows together may not fit in memory.
    """

    def __init__(self, channels: Sequence[Array], steps: Array) -> None:
        self._channels, self._steps = channels, steps
        self.shape = len(steps), sum(channel.shape[1] for channel in channels)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, tuple):
            return np.asarray(self[rows[0]][(..., *rows[1:])])
        steps = self._steps[rows]
        parts = [channel[np.atleast_1d(steps)] for channel in self._channels]
        return np.concatenate(parts, axis=1).reshape(*steps.shape, self.shape[1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)
