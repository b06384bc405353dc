"""A policy as a torch module, for training."""

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.policy.spec import Activation, MlpSpec
from covey.core.values import Array

_ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "selu": nn.SELU,
    "leaky_relu": nn.LeakyReLU,
}


def perceptron(
    layer_sizes: list[tuple[int, int]], activation: Activation = "silu"
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in layer_sizes:
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


class Mlp(nn.Module):
    """Maps observations [..., inputs] to actions before the contract's limit."""

    def __init__(self, architecture: MlpSpec, weights: Array) -> None:
        super().__init__()
        self.architecture = architecture
        self.offset = torch.tensor(architecture.input_offset)
        self.scale = torch.tensor(architecture.input_scale)
        self.layers = perceptron(architecture.layer_sizes, architecture.activation)
        if architecture.squash:
            self.layers.append(nn.Tanh())
        nn.utils.vector_to_parameters(torch.tensor(weights, dtype=torch.float32), self.parameters())

    def forward(self, observation: Tensor) -> Tensor:
        action: Tensor = self.layers((observation - self.offset) * self.scale)
        action = action * self.architecture.output_scale
        if self.architecture.residual:
            return action + observation[..., : self.architecture.outputs]
        return action

    def weights(self) -> Array:
        return nn.utils.parameters_to_vector(self.parameters()).detach().numpy()

    def act(self, observation: Array) -> Array:
        with torch.no_grad():
            return self.forward(torch.from_numpy(observation.astype(np.float32))).numpy()
