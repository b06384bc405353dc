"""The gateway's messages as protobuf. Start here: `make proto` writes the package's other files."""

import os
from typing import Any, TypeVar

from google.protobuf.message import Message
from pydantic_core import to_jsonable_python

from covey.core.protocol.rpc import gateway_pb2
from covey.core.system.files import check
from covey.core.values import WireMessage

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log lines name peers' addresses

MAX_MESSAGE_BYTES = 6 * 2**20  # Flower cuts arrays into 5 MiB
FROM_GATEWAY = "covey-gateway"  # a trailer that tells the gateway's errors from the network's

_W = TypeVar("_W", bound=WireMessage)


def to_protobuf(value: WireMessage) -> Message:
    fields = {name: _encoded(field) for name, field in value if field is not None}
    message: Message = getattr(gateway_pb2, value.wire_name)(**fields)
    return message


def from_protobuf(message: Message, kind: type[_W]) -> _W:
    """Raises `InputError` if a field breaks one of the limits of `kind`."""
    return check(kind, _decoded(message), f"the {kind.wire_name}")


def _encoded(field: Any) -> Any:
    if isinstance(field, WireMessage):
        return to_protobuf(field)
    if isinstance(field, tuple | frozenset):
        return [_encoded(item) for item in field]
    return field if isinstance(field, bytes) else to_jsonable_python(field)


def _decoded(value: Any) -> Any:
    if not isinstance(value, Message):
        return value
    fields = {}
    for field in value.DESCRIPTOR.fields:
        if field.is_repeated:
            fields[field.name] = [_decoded(item) for item in getattr(value, field.name)]
        elif not field.has_presence or value.HasField(field.name):
            fields[field.name] = _decoded(getattr(value, field.name))
    return fields
