"""Checked, immutable values, and the field types that they share."""

import hashlib
from typing import Annotated, Any, TypeAlias

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

Array: TypeAlias = NDArray[Any]

# Names become parts of paths and of TUF target names.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]


class Value(BaseModel):
    """A value with only declared fields, and no NaN or infinity in them."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def describe(error: ValidationError) -> str:
    """Every fault on one line, each after the name of its field."""
    faults = []
    for fault in error.errors():
        field = ".".join(map(str, fault["loc"]))
        cause = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{field}: {cause}" if field else cause)
    return "; ".join(faults)
