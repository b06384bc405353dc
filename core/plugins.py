"""Find installed robots, tasks, strategies and policies by name.

Only entry points count. A name in a run file or a message can never import other code.
"""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pydantic import ConfigDict, ValidationError

from covey.core.errors import InputError
from covey.core.values import Name, Value, describe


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
    if name not in installed(group):
        choices = ", ".join(installed(group)) or "none"
        raise InputError(f"{name!r} is not among the installed {group}, which are: {choices}")
    return entry_points(group=f"covey.{group}")[name].load()


def configure(group: str, choice: Choice) -> Any:
    """The named plug-in class, made from the choice's options."""
    try:
        return load(group, choice.name).model_validate(choice.options)
    except ValidationError as error:
        raise InputError(f"{choice.name}: {describe(error)}") from None
