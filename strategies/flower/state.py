"""A Flower strategy's attributes as arrays, for a run's checkpoint. Nothing is pickled.

One array holds JSON that describes the attributes, and names the other arrays.
"""

import json
import logging
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from inspect import isclass, ismodule, isroutine
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from covey.core.errors import RefusedError
from covey.core.values import Array

INDEX = "flower"

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, ArrayRecord)}


class Attributes:
    """Saves and restores one strategy. Make it straight after the strategy."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self._initial = dict(vars(strategy))
        self._wrapped = {
            name: Attributes(value)
            for name, value in self._initial.items()
            if isinstance(value, Strategy)
        }

    def save(self) -> dict[str, Array]:
        """Raises `RefusedError` for an attribute that cannot be saved."""
        writer = _Writer()
        index = json.dumps(self._describe(writer)).encode()
        return {INDEX: np.frombuffer(index, np.uint8), **writer.arrays}

    def restore(self, state: Mapping[str, Array]) -> None:
        arrays = {name: array.copy() for name, array in state.items()}
        self._assign(json.loads(state[INDEX].tobytes()), arrays)

    def _describe(self, writer: "_Writer") -> dict[str, Any]:
        described: dict[str, Any] = {}
        for name, value in vars(self.strategy).items():
            initial = self._initial.get(name)
            if name in self._wrapped and value is initial:
                described[name] = ["strategy", self._wrapped[name]._describe(writer)]
            elif value is initial and _is_constant(value):
                described[name] = ["initial", None]
            elif type(value) is type(initial) is defaultdict:
                described[name] = ["defaultdict", writer.describe(dict(value), name)]
            else:
                described[name] = writer.describe(value, name)
        return described

    def _assign(self, described: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        attributes = vars(self.strategy)
        for name in attributes.keys() - described.keys():
            del attributes[name]
        for name, (kind, content) in described.items():
            if kind == "strategy":
                self._wrapped[name]._assign(content, arrays)
            elif kind == "defaultdict":
                factory = self._initial[name].default_factory
                attributes[name] = defaultdict(factory, _rebuild(content, arrays))
            elif kind != "initial":
                attributes[name] = _rebuild([kind, content], arrays)


class _Writer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[int, str] = {}  # by identity, so that a shared array stays shared

    def describe(self, value: Any, attribute: str) -> list[Any]:
        """[kind, content], in JSON's types."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return ["json", value]
        if kind is np.ndarray and not value.dtype.hasobject:
            return ["array", self._add(value, value)]
        if isinstance(value, np.number | np.bool_):
            return ["scalar", self._add(value, np.asarray(value))]
        if kind is FlowerArray:
            return ["flower array", self._add(value, value.numpy())]
        if kind is torch.Tensor and value.is_cpu and not value.requires_grad:
            return ["tensor", self._add(value, value.numpy())]
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return ["generator", value.bit_generator.state]
        if kind is deque:
            return ["deque", [self.describe(list(value), attribute), value.maxlen]]
        if kind in _SEQUENCES.values():
            return [kind.__name__, [self.describe(item, attribute) for item in value]]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [self.describe(pair, attribute) for pair in value.items()]]
        raise RefusedError(
            f"its attribute {attribute} holds a {kind.__name__}, which a checkpoint cannot keep; "
            "keep its state in numbers, text, arrays, lists and dicts"
        )

    def _add(self, owner: object, array: Array) -> str:
        name = self._names.setdefault(id(owner), f"{INDEX}.{len(self._names)}")
        self.arrays[name] = array.copy()
        return name


def _rebuild(described: list[Any], arrays: Mapping[str, Array]) -> Any:
    kind, content = described
    match kind:
        case "json":
            return content
        case "array":
            return arrays[content]
        case "scalar":
            return arrays[content][()]
        case "flower array":
            return FlowerArray(arrays[content])
        case "tensor":
            return torch.from_numpy(arrays[content])
        case "generator":
            generator = np.random.default_rng()
            generator.bit_generator.state = content
            return generator
        case "deque":
            return deque(_rebuild(content[0], arrays), content[1])
    items = [_rebuild(item, arrays) for item in content]
    return _SEQUENCES[kind](items) if kind in _SEQUENCES else _MAPPINGS[kind](dict(items))


def _is_constant(value: object) -> bool:
    """Whether the constructor's own value serves as well after a restart."""
    is_code = isroutine(value) or isclass(value) or ismodule(value)
    return is_code or isinstance(value, PurePath | Enum | logging.Logger | torch.device | bytes)
