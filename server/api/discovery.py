"""Find the declared operations, from which the routes and the commands are derived."""

import pkgutil
from importlib import import_module
from types import ModuleType
from typing import Any

from covey.server.api import operations
from covey.server.api.operation import Operation


def modules() -> list[ModuleType]:
    """Every module of operations."""
    listed = pkgutil.iter_modules(operations.__path__, f"{operations.__name__}.")
    return [import_module(module.name) for module in listed]


def operations_of(module: ModuleType) -> list[Operation[Any, Any]]:
    return [
        value
        for value in vars(module).values()
        if isinstance(value, Operation) and value.function.__module__ == module.__name__
    ]
