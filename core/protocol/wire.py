"""Typed values as the content of Flower messages. Arrays travel raw, the other fields as JSON."""

import json
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import ValidationError

from covey.core.errors import InputError
from covey.core.values import Array, WireMessage, describe

V = TypeVar("V", bound=WireMessage)

FORMAT = 1
MAX_JSON_BYTES = 64 * 2**20
_DTYPES = {"<f4", "<u4", "|u1"}


def encode(value: WireMessage) -> RecordDict:
    arrays = {name: field for name, field in value if isinstance(field, np.ndarray)}
    header = ConfigRecord(
        {
            "format": FORMAT,
            "kind": value.wire_name,
            "fields": value.model_dump_json(exclude=set(arrays)),
        }
    )
    raw = {
        name: FlowerArray(array.dtype.str, array.shape, "raw", array.tobytes())
        for name, array in arrays.items()
    }
    return RecordDict({"covey": header, "arrays": ArrayRecord(raw)})


def decode(content: RecordDict, expected: Iterable[type[V]]) -> V:
    """Read a value of one of the expected kinds. Its arrays are read-only."""
    header, arrays = content.get("covey"), content.get("arrays")
    if not isinstance(header, ConfigRecord) or not isinstance(arrays, ArrayRecord):
        raise InputError("not a Covey message")
    if header.get("format") != FORMAT:
        raise InputError("a message of another format; upgrade Covey on both sides")
    name, text = header.get("kind"), header.get("fields")
    kind = next((candidate for candidate in expected if candidate.wire_name == name), None)
    if kind is None or not isinstance(text, str) or len(text) > MAX_JSON_BYTES:
        raise InputError("a message of an unexpected kind or size")
    try:
        fields = json.loads(text) | {name: _array(array) for name, array in arrays.items()}
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"a malformed {kind.wire_name}: {describe(error)}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a malformed {kind.wire_name}: {error}") from None


def size(content: RecordDict) -> int:
    """The bytes of an encoded value."""
    return sum(record.count_bytes() for record in content.values())


def _array(raw: FlowerArray) -> Array:
    if raw.dtype not in _DTYPES:
        raise ValueError("an array of an unexpected type")
    return np.frombuffer(raw.data, raw.dtype).reshape(raw.shape)
