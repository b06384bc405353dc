"""Bound what each unit adds to a sum."""

import numpy as np
import torch

from covey.core.values import Array


def clipped_sum(rows: Array, norm: float) -> tuple[Array, Array]:
    """Shorten each of [rows, size] to `norm`, and sum them in units of `norm`.

    Also returns the rows' lengths in those units. A row with NaN or infinity counts as zero.
    """
    from opacus.optimizers import DPOptimizer  # it takes seconds to load

    # In doubles, a float32 row's length cannot overflow, nor round to much above the norm.
    samples = torch.tensor(rows, dtype=torch.float64).div_(norm)
    lengths = torch.linalg.vector_norm(samples, dim=1)
    if (broken := ~lengths.isfinite()).any():
        samples[broken], lengths[broken] = 0.0, 0.0

    carrier = torch.nn.Parameter(torch.empty(rows.shape[1], dtype=torch.float64))
    opacus = DPOptimizer(
        torch.optim.SGD([carrier]), noise_multiplier=0, max_grad_norm=1.0, expected_batch_size=1
    )
    vars(carrier)["grad_sample"] = samples
    opacus.clip_and_accumulate()
    return np.asarray(vars(carrier)["summed_grad"].numpy()), lengths.numpy()
