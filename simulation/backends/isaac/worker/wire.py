"""A message: two lengths, a JSON header, and the bytes of the numeric arrays that it lists."""

import json
import math
import struct
from collections.abc import Mapping
from io import BufferedIOBase
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

FORMAT = 1
MAX_BYTES = 2**31
_LENGTHS = struct.Struct("<QQ")
_KINDS = "biuf"


def send(sink: BufferedIOBase, fields: Mapping[str, Any], arrays: Arrays | None = None) -> None:
    arrays = arrays or {}
    listed = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps({"format": FORMAT, "fields": fields, "arrays": listed}).encode()
    body = b"".join(array.tobytes() for array in arrays.values())
    sink.write(_LENGTHS.pack(len(header), len(body)) + header + body)
    sink.flush()


def receive(source: BufferedIOBase) -> tuple[dict[str, Any], Arrays]:
    """Raises EOFError if the other side has gone, and ValueError for what is not a message."""
    lengths = _LENGTHS.unpack(_read(source, _LENGTHS.size))
    if sum(lengths) > MAX_BYTES:
        raise ValueError(f"a message has {sum(lengths):,} bytes; the limit is {MAX_BYTES:,}")
    header, body = json.loads(_read(source, lengths[0])), _read(source, lengths[1])
    try:
        if header["format"] != FORMAT:
            raise ValueError(f"a message has format {header['format']}, not {FORMAT}")
        arrays, start = {}, 0
        for name, kind, shape in header["arrays"]:
            if np.dtype(kind).kind not in _KINDS:
                raise ValueError(f"the array {name} does not hold numbers")
            arrays[name] = np.frombuffer(body, kind, math.prod(shape), start).reshape(shape)
            start += arrays[name].nbytes
        return dict(header["fields"]), arrays
    except (KeyError, TypeError, SyntaxError, OverflowError) as error:
        raise ValueError(f"a message has a broken header ({error!r})") from None


def _read(source: BufferedIOBase, count: int) -> bytes:
    if len(data := source.read(count)) < count:
        raise EOFError
    return data
