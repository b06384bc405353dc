"""Checked, immutable values, and the field types that they share."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

Array: TypeAlias = NDArray[Any]  # a NumPy array of any shape and type

_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
_LABEL = r"^[^\p{Cc}\s]([^\p{Cc}]*[^\p{Cc}\s])?$"
_PATTERNS = {
    _NAME: "use up to 64 ASCII letters, digits and . - _, with a letter or digit first",
    _LABEL: "use one line of text, with no space at either end",
}

Name = Annotated[str, Field(pattern=_NAME)]  # it becomes part of paths and of TUF target names
Label = Annotated[str, Field(max_length=200, pattern=_LABEL)]  # a site, a model or a data subject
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


class WireMessage(Value):
    """A value that travels between a robot and its server.

    Each subclass states its `wire_name`. Robots in the field and their logs depend on that name,
    so it never changes, whatever the class is called.
    """

    wire_name: ClassVar[str]

    def __init_subclass__(cls, *, wire_name: str) -> None:
        super().__init_subclass__()
        cls.wire_name = wire_name


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def describe(error: ValidationError | Sequence[Mapping[str, Any]]) -> str:
    """Every fault on one line, each after the name of its field."""
    faults = []
    for fault in error.errors() if isinstance(error, ValidationError) else error:
        field = ".".join(map(str, fault["loc"]))
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "string_pattern_mismatch":
            cause = _PATTERNS.get(fault["ctx"]["pattern"], cause)
        faults.append(f"{field}: {cause}" if field else cause)
    return "; ".join(faults)


def without_none(**fields: Any) -> dict[str, Any]:
    """The fields that were given, so that the others keep their defaults."""
    return {name: value for name, value in fields.items() if value is not None}


def optional(default: Any, **rules: Any) -> Any:
    """A field that is not written while it has its default, so that files keep their bytes."""
    return Field(default=default, exclude_if=lambda value: value == default, **rules)
