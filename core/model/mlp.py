"""A policy as a torch module, for training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.model.graph.dense_layers import DenseLayer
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
        self.inputs, self.output_scale, self.chunk = (
            architecture.inputs,
            architecture.output_scale,
            1,
        )
        self.dense_layers = [
            DenseLayer(2 * index, 2 * index + 1, *sizes, inputs_first=False, product="")
            for index, sizes in enumerate(architecture.layer_sizes)
        ]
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

    @contextmanager
    def recording(self) -> Iterator[list[list[tuple[Tensor, Tensor]]]]:
        """Record each dense layer's inputs and outputs, as `GraphModule.recording` does."""

        def record(
            pairs: list[tuple[Tensor, Tensor]], _: nn.Module, given: tuple[Tensor], output: Tensor
        ) -> None:
            pairs.append((given[0], output))

        records: list[list[tuple[Tensor, Tensor]]] = [[] for _ in self.dense_layers]
        with ExitStack() as hooks:
            for layer, pairs in zip(list(self.layers)[::2], records, strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(record, pairs)))
            yield records

    def weights(self) -> Array:
        return nn.utils.parameters_to_vector(self.parameters()).detach().numpy()

    def act(self, observation: Array) -> Array:
        with torch.no_grad():
            return self.forward(torch.from_numpy(observation.astype(np.float32))).numpy()
