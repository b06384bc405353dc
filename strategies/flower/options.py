"""Check a run file's options against the constructor of a Flower strategy."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, get_type_hints

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.fedopt import FedOpt
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)

from covey.core.errors import InputError
from covey.core.values import describe

_Share = Annotated[float, Field(ge=0, le=1)]
_Decay = Annotated[float, Field(ge=0, lt=1)]
_Nodes = Annotated[int, Field(ge=0, le=10_000)]

# Flower takes any number for these, and then diverges or does nothing.
_RANGES: dict[type, dict[str, Any]] = {
    flower.FedAvg: {
        "fraction_train": _Share,
        "fraction_evaluate": _Share,
        "min_train_nodes": _Nodes,
        "min_available_nodes": _Nodes,
    },
    FedOpt: {"eta": PositiveFloat, "tau": PositiveFloat, "beta_1": _Decay, "beta_2": _Decay},
    flower.FedAvgM: {"server_learning_rate": PositiveFloat, "server_momentum": _Decay},
    flower.FedProx: {"proximal_mu": NonNegativeFloat},
    flower.MultiKrum: {"num_malicious_nodes": NonNegativeInt, "num_nodes_to_select": PositiveInt},
    flower.Bulyan: {"num_malicious_nodes": Annotated[int, Field(ge=0, le=250)]},
}


def is_stock(kind: type[flower.Strategy]) -> bool:
    """Whether the class is Flower's own, and not a user's."""
    return kind.__module__.startswith("flwr.")


def parameters(kind: type[flower.Strategy]) -> dict[str, inspect.Parameter]:
    """Those of the constructor that can be given by name."""
    return {
        name: parameter
        for name, parameter in inspect.signature(kind).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def checked(kind: type[flower.Strategy], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with their defaults. Raises `InputError` with every fault."""
    named, types = parameters(kind), _types(kind)
    signature = inspect.signature(kind).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
    options = {name: option.default for name, option in named.items() if _is_plain(option.default)}
    faults = [
        f"{name}: Field required"
        for name, parameter in named.items()
        if parameter.default is parameter.empty and name not in given
    ]
    for name, value in given.items():
        if name not in named and not takes_any:
            faults.append(f"{name}: not an option of {kind.__name__}, which has {', '.join(named)}")
            continue
        options[name] = value
        try:
            with suppress(PydanticUserError):  # an annotation that pydantic cannot check
                config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
                checker = TypeAdapter(types.get(name, Any), config=config)
                options[name] = checker.validate_python(value)
        except ValidationError as error:
            faults.append(f"{name}: {describe(error)}")
    if is_stock(kind) and "eta_l" in named and options["eta_l"] != named["eta_l"].default:
        faults.append("eta_l: Flower never sends it to its clients; set local_learning_rate")
    if faults:
        raise InputError("; ".join(faults))
    return options


def _types(kind: type[flower.Strategy]) -> dict[str, Any]:
    """A subclass may pass options on to its bases, whose types then hold."""
    types: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        with suppress(NameError, TypeError):  # an annotation that exists only for type checkers
            types |= get_type_hints(vars(base).get("__init__"))
    for base, ranges in _RANGES.items():
        if issubclass(kind, base):
            types |= ranges
    return types


def _is_plain(value: object) -> bool:
    """Whether a run file can hold it."""
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (bool, int, str)
