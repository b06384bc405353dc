"""A policy as plain data, for training: a contract, what is fixed of its network, and weights."""

from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from covey.core.errors import InputError, RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.policy.manifest import Range
from covey.core.policy.signature import Signature
from covey.core.system.plugins import Choice
from covey.core.values import Array, Digest, Value, optional, sha256

MAX_PARAMETERS = 20_000_000
USUAL_WINDOW, MAX_WINDOW = 32, 1000  # steps through which a recurrent policy's gradient flows
Activation: TypeAlias = Literal["silu", "elu", "relu", "tanh", "selu", "leaky_relu"]


class MlpSpec(Value):
    """All that is fixed during training.

    action = output_scale * mlp((observation - input_offset) * input_scale). `squash` puts a tanh
    after the last layer. A residual policy adds the first `outputs` observation values.
    """

    input_offset: tuple[float, ...] = Field(min_length=1)
    input_scale: tuple[float, ...]
    hidden: tuple[PositiveInt, ...] = Field(max_length=32)
    outputs: PositiveInt
    output_scale: PositiveFloat = 1.0
    residual: bool = False
    activation: Activation = "silu"
    squash: bool = False

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if len(self.input_scale) != self.inputs:
            raise ValueError(f"{len(self.input_scale)} input scales for {self.inputs} inputs")
        if self.residual and self.outputs > self.inputs:
            raise ValueError("a residual policy needs an input for each output")
        if self.parameters > MAX_PARAMETERS:
            raise ValueError(f"{self.parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")
        return self

    @classmethod
    def for_contract(cls, contract: PolicyContract, hidden: tuple[int, ...]) -> Self:
        return cls(
            input_offset=tuple(contract.observation_offset),
            input_scale=tuple(contract.observation_scale),
            hidden=hidden,
            outputs=len(contract.actuators),
        )

    @property
    def inputs(self) -> int:
        return len(self.input_offset)

    @property
    def layer_sizes(self) -> list[tuple[int, int]]:
        """(inputs, outputs) of each layer."""
        return list(pairwise((self.inputs, *self.hidden, self.outputs)))

    @property
    def parameters(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in self.layer_sizes)

    def split(self, flat: Array) -> list[tuple[Array, Array]]:
        """Views of [..., parameters] as each layer's weight [..., out, in] and bias [..., out]."""
        layers, start = [], 0
        for inputs, outputs in self.layer_sizes:
            middle = start + inputs * outputs
            weight = flat[..., start:middle].reshape(*flat.shape[:-1], outputs, inputs)
            start = middle + outputs
            layers.append((weight, flat[..., middle:start]))
        return layers

    def initial_weights(self, rng: np.random.Generator) -> Array:
        """Random hidden layers and a zero last one, so that the network starts at zero."""
        flat = np.zeros(self.parameters, dtype=np.float32)
        for weight, _ in self.split(flat)[:-1]:
            weight[:] = rng.normal(0, (2 / weight.shape[1]) ** 0.5, weight.shape)
        return flat


class FactorySpec(Value):
    """A torch module that an installed function builds. Its frozen parts never travel."""

    factory: Choice
    parameters: int = Field(ge=1, le=MAX_PARAMETERS)  # that train
    frozen_sha256: Digest
    inputs: tuple[str, ...] = optional(("observation",), min_length=1)  # channels, side by side


class TrainedTensor(Value):
    """A part of the flat weights of a graph."""

    name: str
    shape: tuple[PositiveInt, ...]


class GraphSpec(Value):
    """A user's ONNX graph, and which of its weights train. The rest is frozen.

    The file is large, so it is never part of the JSON. Whoever reads that adds it by `with_file`.
    """

    policy_sha256: Digest  # of the file that training starts from
    tensors: tuple[TrainedTensor, ...] = Field(min_length=1)  # in the order of the flat weights
    rank: PositiveInt | None = None  # of low-rank adapters, whose trained factors they then are
    file: bytes = Field(default=b"", exclude=True, repr=False)

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise ValueError("a tensor is listed twice")
        if self.parameters > MAX_PARAMETERS:
            raise ValueError(f"{self.parameters:,} parameters; the limit is {MAX_PARAMETERS:,}")
        return self

    @property
    def parameters(self) -> int:
        return sum(prod(tensor.shape) for tensor in self.tensors)

    def by_name(self, flat: Array) -> dict[str, Array]:
        """Views of [..., parameters] as each tensor [..., *shape], by name."""
        if flat.shape[-1] != self.parameters:
            raise InputError(f"{flat.shape[-1]:,} weights for {self.parameters:,} parameters")
        ends = np.cumsum([prod(tensor.shape) for tensor in self.tensors])
        parts = zip(self.tensors, np.split(flat, ends[:-1], axis=-1), strict=True)
        return {tensor.name: part.reshape(flat.shape[:-1] + tensor.shape) for tensor, part in parts}

    def require_file(self) -> bytes:
        if not self.file:
            raise InputError(f"training needs the file of the policy {self.policy_sha256[:12]}")
        return self.file

    def with_file(self, file: bytes) -> Self:
        if sha256(file) != self.policy_sha256:
            raise RefusedError("this is not the policy that the run starts from")
        return self.model_copy(update={"file": file})


class Trainable(Value):
    """Which weights of a graph train. Normalisers never do."""

    weights: tuple[str, ...] = Field(default=("*",), min_length=1)  # patterns, as in a shell
    rank: int | None = Field(default=None, ge=1, le=256)  # train low-rank adapters of them


ModelSpec: TypeAlias = MlpSpec | FactorySpec | GraphSpec


@dataclass(frozen=True)
class Policy:
    contract: PolicyContract
    architecture: ModelSpec
    weights: Array  # float32 [parameters]
    action_range: Range | None = None  # that its ONNX file clamps each action to
    signature: Signature | None = None  # of a perceptron's or a factory's file, if it has one
