"""Decode ROS 2 messages by the bag's own definitions, and pick fields from them."""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.typesys import (
    Stores,
    TypesysError,
    get_types_from_idl,
    get_types_from_msg,
    get_typestore,
)
from rosbags.typesys.store import Typestore

from covey.core.errors import InputError
from covey.core.importing.mapping import FIELD_STEP
from covey.core.importing.storage import Topic
from covey.core.text.names import short_list


class UndecodableError(Exception):
    """The message says why, and what to do."""


def decoder(topic: Topic, definitions: Path | None) -> Callable[[bytes], Any]:
    if topic.encoding != "cdr":
        raise UndecodableError(f"its encoding is {topic.encoding}, and only cdr is read")
    try:
        if topic.definition.strip():
            store = _store_of(topic.kind, topic.definition)
        else:
            store = _store_with(definitions)
        store.get_msgdef(topic.kind)
    except (KeyError, TypesysError, AssertionError, SyntaxError, RecursionError):
        raise UndecodableError(
            f"the bag has no whole definition of {topic.kind}; name a folder of .msg files as "
            '"definitions" in the map'
        ) from None
    return partial(store.deserialize_cdr, typename=topic.kind)


def pick(message: Any, field: str) -> list[float]:
    """The numbers under a path such as `motor_state[0:12].q`, in order."""
    values = [message]
    for name, index, stop in _steps(field):
        names = _fields(values[0]) if values else [name]
        if name not in names:
            raise UndecodableError(f"no field {name!r} among {short_list(names)}; correct the map")
        values = [getattr(parent, name) for parent in values]
        if index or stop:
            if not all(isinstance(value, list | np.ndarray) for value in values):
                raise UndecodableError(f"{name} is not a list; correct the map")
            end = int(index) + 1 if not stop else int(stop[1:]) if stop[1:] else None
            values = [value[int(index or 0) : end] for value in values]
        if values and isinstance(values[0], list):
            values = [item for value in values for item in value]
    return [number for value in values for number in _numbers(value, field)]


def _numbers(value: Any, field: str) -> list[float]:
    if isinstance(value, int | float):
        return [value]
    if isinstance(value, np.ndarray):
        return list(value.tolist())
    if isinstance(value, str):
        raise UndecodableError(f"{field} holds text; map only numbers")
    parts = value if isinstance(value, list) else [getattr(value, name) for name in _fields(value)]
    return [number for part in parts for number in _numbers(part, field)]


def _fields(message: Any) -> list[str]:
    """Without constants, which ROS spells in capitals."""
    names = getattr(message, "__dataclass_fields__", ())
    return [name for name in names if name[0] != "_" and not name.isupper()]


@cache
def _steps(field: str) -> list[tuple[str, str, str]]:
    return FIELD_STEP.findall(field)


@cache
def _store_of(kind: str, definition: str) -> Typestore:
    """One for each type, because two bags may define one name differently."""
    store = get_typestore(Stores.EMPTY)
    if re.match(r"\s*(=+\nIDL: |module |//|#include)", definition):
        for part in filter(str.strip, re.split(r"=+\nIDL: .*\n", definition)):
            store.register(get_types_from_idl(part))
    else:
        store.register(get_types_from_msg(definition, kind))
    return store


def _store_with(folder: Path | None) -> Typestore:
    if folder is None:
        return _standard_store()
    store = get_typestore(Stores.ROS2_HUMBLE)
    if not (files := sorted(folder.resolve().glob("**/msg/[!.]*.msg"))):
        raise InputError(f"{folder}: no PACKAGE/msg/NAME.msg in it; correct definitions in the map")
    for file in files:
        try:
            kind = f"{file.parents[1].name}/msg/{file.stem}"
            store.register(get_types_from_msg(file.read_text(encoding="utf-8-sig"), kind))
        except (TypesysError, UnicodeDecodeError) as error:
            raise InputError(f"{file}: {str(error)[:200]}; correct or remove it") from None
    return store


@cache
def _standard_store() -> Typestore:
    """Humble is the last release whose bags carry no definitions."""
    return get_typestore(Stores.ROS2_HUMBLE)
