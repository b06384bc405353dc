"""The gateway's protocol, and checked values to and from its messages."""

import os
from typing import Any, TypeVar

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message

from covey.core.protocol.rpc import gateway_pb2
from covey.core.system.files import check
from covey.core.values import Value

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log lines name peers' addresses

SERVICE = gateway_pb2.DESCRIPTOR.services_by_name["Gateway"]
MAX_MESSAGE_BYTES = 6 * 2**20  # Flower cuts arrays into 5 MiB

M = TypeVar("M", bound=Message)
V = TypeVar("V", bound=Value)


def message_types(method: str) -> tuple[Any, Any]:
    """Of the request and of the reply."""
    described = SERVICE.methods_by_name[method]
    names = described.input_type.name, described.output_type.name
    return getattr(gateway_pb2, names[0]), getattr(gateway_pb2, names[1])


def to_message(value: Value, kind: type[M]) -> M:
    return ParseDict(value.model_dump(mode="json", exclude_none=True), kind())


def to_value(message: Message, kind: type[V]) -> V:
    return check(kind, _fields(message), f"the {message.DESCRIPTOR.name}")


def _fields(message: Any) -> dict[str, Any]:
    fields = {}
    for field in message.DESCRIPTOR.fields:
        if not field.has_presence or message.HasField(field.name):
            value, read = getattr(message, field.name), _fields if field.message_type else _same
            fields[field.name] = list(map(read, value)) if field.is_repeated else read(value)
    return fields


def _same(value: Any) -> Any:
    return value
