"""Units for a graph's weights and for its loss, so that one step size suits any graph.

Each tensor moves in proportion to its own size. The loss is then scaled to a curvature of about
one, which is measured on made-up inputs. So both come from the file alone, and cost no privacy.
"""

import numpy as np
import torch
from torch import Tensor

from covey.core.model.graph.module import GraphModule
from covey.core.policy.contract import PolicyContract
from covey.core.values import Array

_ROWS, _PICTURE_ROWS, _DIRECTIONS = 16, 2, 4


def weight_scales(module: GraphModule) -> Array:
    """Each weight's unit [parameters]: its tensor's root mean square, or if zero the others'."""
    sizes = np.array(module.weight_sizes)
    usual = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    units = np.where(sizes > 0, sizes, usual)
    return np.repeat(units.astype(np.float32), [tensor.numel() for tensor in module.parameters()])


def loss_scale(module: GraphModule, contract: PolicyContract, scales: Array) -> float:
    """One over the mean squared change of an output, for the step of length one that moves it most.

    `module` must have the weights of its file.
    """
    generator = torch.Generator().manual_seed(0)
    outputs, squares = _run(module, _probes(module, contract, generator)), []
    for _ in range(_DIRECTIONS):
        signs = torch.randn(outputs.shape, generator=generator).sign()
        gradients = torch.autograd.grad(
            outputs, list(module.parameters()), signs, retain_graph=True, materialize_grads=True
        )
        scaled = torch.cat([part.flatten() for part in gradients]) * torch.from_numpy(scales)
        squares.append(float(scaled.double().square().sum()) / outputs.numel())
    curvature = float(np.mean(squares))
    return 1 / curvature if 1e-30 < curvature < 1e30 else 1.0


def _probes(module: GraphModule, contract: PolicyContract, generator: torch.Generator) -> Tensor:
    """Inputs around the contract's offsets, as spread out as the first trained layer expects.

    A contract need not state the spread of raw values, but a hidden layer's is always about one.
    """
    size = min(contract.observation_size, module.inputs)
    rows = _ROWS if size == module.inputs else _PICTURE_ROWS
    centre = torch.rand(module.inputs, generator=generator)
    centre[:size] = torch.from_numpy(contract.observation_offset[:size])
    deviations = torch.zeros(rows, module.inputs)
    deviations[:, :size] = torch.randn(rows, size, generator=generator)
    deviations[:, :size] /= torch.from_numpy(contract.observation_scale[:size]).float()
    for _ in range(2 if module.dense_layers else 0):
        with module.recording() as records:
            _run(module, centre + deviations)
        inputs, outputs = (torch.cat(part).detach() for part in zip(*records[0], strict=True))
        hidden = outputs if len(records) > 1 else inputs
        if len(hidden) > 1 and 0 < (spread := float(hidden.var(dim=0).mean().sqrt())) < np.inf:
            deviations /= spread
    return centre + deviations


def _run(module: GraphModule, inputs: Tensor) -> Tensor:
    return module.sequence(inputs[:, None], module.initial_state(1))[0]
