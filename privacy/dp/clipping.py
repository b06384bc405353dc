"""Bound what each unit adds to a sum."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from covey.core.values import Array


def clipped_sum(rows: Array, norm: float) -> tuple[Array, Array]:
    """Shorten each of [rows, size] to `norm`, and sum them in units of `norm`.

    Also returns the rows' lengths in those units. A row with NaN or infinity counts as zero.
    """
    # In doubles, a float32 row's length cannot overflow, nor round to much above the norm.
    samples = np.multiply(rows, 1 / norm, dtype=np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", samples, samples))
    if (broken := ~np.isfinite(lengths)).any():
        samples[broken], lengths[broken] = 0.0, 0.0

    opacus = _clipper(rows.shape[1], threading.get_ident())
    slots = vars(opacus.params[0])
    slots.update(grad_sample=torch.from_numpy(samples), summed_grad=None)
    opacus.clip_and_accumulate()
    del slots["grad_sample"]
    return slots.pop("summed_grad").numpy(), lengths


@lru_cache(maxsize=8)
def _clipper(size: int, thread: int) -> Any:
    """Opacus's optimiser, used only to clip: its noise does not come from a cipher."""
    from opacus.optimizers import DPOptimizer  # it takes seconds to load

    sgd = torch.optim.SGD([torch.nn.Parameter(torch.empty(size, dtype=torch.float64))])
    return DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=1.0, expected_batch_size=1)
