"""Writes gateway.proto from the calls in `core.protocol.gateway`, with their comments.

`make proto` runs it, and then protoc.
"""

import inspect
import re
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AwareDatetime

from covey.core.protocol import gateway
from covey.core.values import WireMessage

_HEADER = """\
// What a robot says to its server, over gRPC with mutual TLS. No request names a robot: the
// certificate does. `make proto` generates this file from core/protocol/gateway.py.
//
// INVALID_ARGUMENT    the request will never do
// PERMISSION_DENIED   a rule says no, for now
// UNAUTHENTICATED     the robot is unknown, or its certificate has expired or been replaced
// RESOURCE_EXHAUSTED  past a limit of size or rate
// UNAVAILABLE         try again later
//
// Times are RFC 3339, and days are YYYY-MM-DD.

syntax = "proto3";

package covey.v1;
"""
_SCALARS = {bool: "bool", int: "uint32", float: "double", bytes: "bytes"}


def proto_text() -> str:
    lines, source = [_HEADER, "service Gateway {"], inspect.getsource(gateway)
    kinds: list[type[WireMessage]] = []
    for name, call in gateway.CALLS.items():
        if comment := re.search(rf'^# (.*)\n\w+ = Call\("{name}"', source, re.MULTILINE):
            lines.append(f"  // {comment[1]}")
        lines.append(f"  rpc {name}({call.request.wire_name}) returns ({call.reply.wire_name});")
        kinds += [*_with_parts(call.request), *_with_parts(call.reply)]
    lines.append("}")
    for kind in dict.fromkeys(kinds):
        lines += _message(kind)
    return "\n".join(lines) + "\n"


def _with_parts(kind: Any) -> Iterator[type[WireMessage]]:
    """A message, and then the messages inside it."""
    if issubclass(kind, WireMessage):
        yield kind
        for field in kind.model_fields.values():
            yield from _with_parts(_unwrapped(field.annotation)[1])


def _message(kind: type[WireMessage]) -> Iterator[str]:
    yield ""
    if kind.__doc__:
        yield f"// {kind.__doc__.splitlines()[0]}"
    yield f"message {kind.wire_name} {{"
    source = inspect.getsource(kind)
    for name, field in kind.model_fields.items():
        numbers = [note for note in field.metadata if isinstance(note, int)]
        if len(numbers) != 1:
            raise TypeError(f"give {kind.__name__}.{name} a number, as in Annotated[str, 7]")
        label, item = _unwrapped(field.annotation)
        type_name = "uint64" if "uint64" in field.metadata else _type_name(item)
        line = f"  {label}{type_name} {name} = {numbers[0]};"
        if comment := re.search(rf"^    {name}: .*?  # (.*)", source, re.MULTILINE):
            line += f"  // {comment[1]}"
        yield line
    yield "}"


def _unwrapped(annotation: Any) -> tuple[str, type]:
    """A field's protobuf label, and the class of the field or of its items."""
    origin = get_origin(annotation)
    if origin is None:
        return "", annotation
    first, *others = get_args(annotation)
    if origin is Literal:
        return "", type(first)
    if origin is Annotated:
        return _unwrapped(first)
    if origin in (tuple, frozenset):
        return "repeated ", _unwrapped(first)[1]
    if origin in (Union, UnionType) and others == [NoneType]:
        return "optional ", _unwrapped(first)[1]
    raise TypeError(f"{annotation} has no protobuf form")


def _type_name(kind: type) -> str:
    if issubclass(kind, WireMessage):
        return kind.wire_name
    if issubclass(kind, (str, date, AwareDatetime)):
        return "string"
    return _SCALARS[kind]


if __name__ == "__main__":
    (Path(gateway.__file__).parent / "rpc" / "gateway.proto").write_text(proto_text())
