"""A policy's signature: which tensor of its graph takes or gives what.

The contract belongs to the fleet, and a signature to one policy. So a fleet can go from a
perceptron to an LSTM, or to an export with other tensor names.
"""

from math import prod
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, PositiveInt, model_validator

from covey.core.errors import InputError
from covey.core.policy.contract import PolicyContract
from covey.core.values import Value

WHOLE_OBSERVATION = "observation"
EPISODE_STEP = "episode_step"  # the number of steps since the episode began
MAX_TENSOR_VALUES = 2**26  # for one robot


Shape: TypeAlias = Annotated[tuple[PositiveInt, ...], Field(max_length=8)]


class GraphInput(Value):
    """An input tensor, filled with what it `reads`, side by side and in that order.

    It may read terms and cameras of the contract by name, `WHOLE_OBSERVATION` and `EPISODE_STEP`.
    """

    name: str
    shape: Shape  # for one robot
    reads: tuple[str, ...] = Field(default=(WHOLE_OBSERVATION,), min_length=1)
    layout: Literal["chw", "hwc"] = "chw"  # of a picture
    white: float = Field(default=1.0, gt=0)  # a picture's greatest value


class RecurrentState(Value):
    """A tensor that starts each episode at zero. Each step's output is the next step's input."""

    input: str
    output: str
    shape: Shape  # for one robot


class Signature(Value):
    """How to run one graph.

    Its `action` tensor holds one action, or a chunk of them as [steps, actuators]. Where the
    contract has choices, it holds a score for each, or the number of the chosen one.
    """

    inputs: tuple[GraphInput, ...] = Field(min_length=1, max_length=64)
    state: tuple[RecurrentState, ...] = Field(default=(), max_length=256)
    action: str
    scaled: bool = True  # it takes `clip(value - offset) * scale`, and not the raw values
    batched: bool = False  # the first axis of every tensor can hold many robots
    execute: PositiveInt | None = None  # steps of a chunk before the next one; else all of them
    ensemble: float | None = Field(default=None, ge=-1, le=1)  # ACT's coefficient

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.state and self.batched:
            raise ValueError("a graph with state runs for one robot at a time")
        if self.ensemble is not None and self.execute not in (None, 1):
            raise ValueError("ensembling takes a new chunk at every step; leave out execute")
        shapes = [tensor.shape for tensor in self.inputs] + [state.shape for state in self.state]
        if sum(map(prod, shapes)) > MAX_TENSOR_VALUES:
            raise ValueError(f"its inputs and state may have {MAX_TENSOR_VALUES:,} values")
        return self

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(name for tensor in self.inputs for name in tensor.reads))

    @property
    def steps_between_runs(self) -> int | None:
        """None if each chunk is executed to its end."""
        return 1 if self.ensemble is not None else self.execute

    def require_fit(self, contract: PolicyContract) -> None:
        """Raise `InputError` unless the contract has all that the inputs read, at their sizes."""
        sizes = readable(contract)
        for tensor in self.inputs:
            if unknown := [name for name in tensor.reads if name not in sizes]:
                raise InputError(
                    f"its input {tensor.name} reads {unknown[0]}, and the contract has only "
                    f"{', '.join(sizes)}"
                )
            if (size := sum(sizes[name] for name in tensor.reads)) != prod(tensor.shape):
                raise InputError(
                    f"its input {tensor.name} takes {prod(tensor.shape)} values, and the contract "
                    f"gives it {size}; use a policy for this robot, or correct the contract's terms"
                )


def readable(contract: PolicyContract) -> dict[str, int]:
    """What a graph's input may read, with the number of values in each."""
    sizes = {WHOLE_OBSERVATION: contract.observation_size, EPISODE_STEP: 1}
    sizes |= {term.name: term.width for term in contract.observation}
    return sizes | {camera.name: camera.size for camera in contract.cameras}
