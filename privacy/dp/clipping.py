"""Bound what each unit adds to a sum."""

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

    from opacus.optimizers import DPOptimizer  # it takes seconds to load

    # Opacus only clips here, since its noise does not come from a cipher. It reads and writes
    # `grad_sample` and `summed_grad`, the two attributes that it documents on a parameter.
    parameter: Any = torch.nn.Parameter(torch.empty(rows.shape[1], dtype=torch.float64))
    parameter.grad_sample = torch.from_numpy(samples)
    sgd = torch.optim.SGD([parameter])
    optimizer = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=1.0, expected_batch_size=1)
    optimizer.clip_and_accumulate()
    return parameter.summed_grad.numpy(), lengths
