"""Find installed robots, tasks, strategies and policies by name.

Only entry points count. A name in a run file or a message can never import other code.
"""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any, cast

from pydantic import ConfigDict, ValidationError

from covey.core.errors import InputError
from covey.core.values import Name, Value, describe

# By name, since these modules import this one, or torch.
_BASE_CLASSES = {
    "tasks": "covey.core.task.Task",
    "detectors": "covey.core.events.Detector",
    "jobs": "covey.privacy.jobs.base.Job",
}


class Choice(Value):
    """A plug-in's name, with its options beside it."""

    model_config = ConfigDict(extra="allow")

    name: Name

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def installed(group: str) -> list[str]:
    return sorted(entry_points(group=f"covey.{group}").names)


@cache
def load(group: str, name: str) -> Any:
    """Import what an entry point names. A user's entry point wins over Covey's of the same name."""
    if name not in installed(group):
        choices = ", ".join(installed(group)) or "none"
        raise InputError(f"{name!r} is not among the installed {group}, which are: {choices}")
    entry = min(entry_points(group=f"covey.{group}", name=name), key=_is_bundled)
    try:
        return entry.load()
    except Exception as error:  # it imports the user's module
        raise InputError(
            f"{name}: {entry.value} cannot be imported ({type(error).__name__}: {error}); "
            f"mend it, or its entry point in covey.{group}"
        ) from None


def configure(group: str, choice: Choice) -> Any:
    """The named plug-in class, made from the choice's options."""
    plugin, base = load(group, choice.name), _BASE_CLASSES.get(group, "covey.core.values.Value")
    if not (isinstance(plugin, type) and issubclass(plugin, resolve_name(base))):
        raise wrong_kind(group, choice.name, f"a subclass of {base}")
    try:
        return cast(type[Value], plugin).model_validate(choice.options)
    except ValidationError as error:
        raise InputError(f"{choice.name}: {describe(error)}") from None
    except TypeError as error:  # an abstract method is missing
        raise InputError(f"{choice.name}: {error}") from None


def call(group: str, name: str, options: Mapping[str, Any]) -> Any:
    """What the named function or class returns for these options."""
    plugin = load(group, name)
    if not callable(plugin):
        raise wrong_kind(group, name, "a function or a class")
    try:
        return plugin(**options)
    except InputError:
        raise
    except Exception as error:  # it runs the user's code
        raise InputError(f"{name}: {type(error).__name__}: {error}") from None


def wrong_kind(group: str, name: str, expected: str) -> InputError:
    return InputError(f"{name}: its entry point in covey.{group} must name {expected}")


def _is_bundled(entry: EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name == "covey"
