"""K-FAC factors (Martens and Grosse 2015) of a policy on public observations, without labels."""

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.model.mlp import Mlp
from covey.core.model.whitening import Whitening
from covey.core.policy.spec import MlpSpec
from covey.core.values import Array

_SAMPLES = 6000
_JITTER = 0.7  # standard deviations, on half the samples: the field is wider than the public data
_DAMPING = 0.3  # of the mean eigenvalue


def preconditioner(architecture: MlpSpec, weights: Array, public: Array) -> Whitening:
    rng, network = np.random.default_rng(0), Mlp(architecture, weights)
    samples = widened(public, _JITTER * public.std(axis=0), rng)

    value = (torch.tensor(samples, dtype=torch.float32) - network.offset) * network.scale
    inputs, outputs = [], []
    for layer in network.layers:
        before, value = value, layer(value)
        if isinstance(layer, nn.Linear):
            inputs.append(nn.functional.pad(before.detach(), (0, 1), value=1.0))
            outputs.append(value)
    errors = torch.tensor(rng.standard_normal(tuple(value.shape)), dtype=torch.float32)
    gradients = torch.autograd.grad(value, outputs, errors)
    pairs = zip(inputs, gradients, strict=True)
    return Whitening(architecture, [(_inverse_root(a), _inverse_root(g)) for a, g in pairs])


def widened(public: Array, jitter: Array, rng: np.random.Generator) -> Array:
    """Samples of the public observations, half of them moved by noise of these deviations."""
    samples: Array = public[rng.integers(len(public), size=_SAMPLES)]
    samples[::2] += jitter * rng.standard_normal(samples[::2].shape)
    return samples


def _inverse_root(samples: Tensor) -> Array:
    moments = (samples.T @ samples).double() / len(samples)
    values, vectors = torch.linalg.eigh(moments)
    damped = values.clamp(min=0) + _DAMPING * (float(values.mean()) or 1.0)
    root: Array = ((vectors / damped.sqrt()) @ vectors.T).float().numpy()
    return root
