"""What a user states about an export, where its graph leaves a doubt."""

from typing import Literal

from pydantic import Field, PositiveInt

from covey.core.errors import Remedy, use
from covey.core.policy.signature import Shape
from covey.core.values import Value


class InputOptions(Value):
    reads: tuple[str, ...] | None = Field(default=None, min_length=1)
    shape: Shape | None = None
    layout: Literal["chw", "hwc"] | None = None
    white: float | None = Field(default=None, gt=0)


class SignatureOptions(Value):
    """The file for `covey policy import --signature`. What it leaves out is inferred."""

    action: str | None = None
    chunk: PositiveInt | None = None  # the number of actions in that output
    execute: PositiveInt | None = None
    ensemble: float | None = Field(default=None, ge=-1, le=1)
    scaled: bool | None = None
    joints: tuple[str, ...] = ()  # the contract's names for the joints in mjlab's metadata
    state: dict[str, str] = Field(default_factory=dict)  # the output that feeds each input
    inputs: dict[str, InputOptions] = Field(default_factory=dict)

    def of_input(self, name: str) -> InputOptions:
        return self.inputs.get(name, InputOptions())


def settle_with(instruction: str) -> Remedy:
    """The remedy of stating something in a signature file."""
    return use(
        f"{instruction} in a TOML file, and give it to {{}} with --signature",
        "policy import",
        advice=f"{instruction} in a signature file, import the policy with it, and give the result",
    )
