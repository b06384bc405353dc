"""The ways in which Covey says no.

An error has a cause, and may have a remedy that names a parameter or a command. The command line,
the console and the API each spell those names in their own way.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Remedy:
    """What to do about an error. Make one with `give`, `see` or `use`."""

    kind: Literal["parameter", "command"]
    text: str  # with {} for each name
    names: tuple[str, ...]
    advice: str = ""  # for a page, where there are no options or commands to name

    def worded(self, spell: Callable[[str], str]) -> str:
        names = iter(self.names)
        return re.sub("{}", lambda _: spell(next(names)), self.text, count=len(self.names))

    def __str__(self) -> str:
        """As the command line words it."""
        if self.kind == "command":
            return self.worded("`covey {}`".format)
        return self.worded(lambda name: "--" + name.replace("_", "-"))


def give(text: str, *parameters: str, advice: str = "") -> Remedy:
    """The remedy of giving parameters, as in `give("name one with {}", "sheet")`."""
    return Remedy("parameter", text, parameters, advice)


def see(command: str, advice: str = "") -> Remedy:
    """The remedy of running a command, as in `see("fleet list")`."""
    return Remedy("command", "see {}", (command,), advice)


def use(text: str, *commands: str, advice: str) -> Remedy:
    """The remedy of running commands, with {} in `text` for each."""
    return Remedy("command", text, commands, advice)


class CoveyError(Exception):
    """An error with a `cause`, and perhaps a `remedy`. `str(error)` gives both."""

    def __init__(self, cause: str = "", remedy: Remedy | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else str(self.cause)


class InputError(CoveyError):
    """Bad usage or bad input, for which a command exits with status 2.

    `str(error)` names the file, the cause and the remedy. `cause` and `remedy` hold the parts.

        raise InputError("map.toml: it names no time column; set time.column")
    """

    faults: Sequence[str] = ()  # of a sheet that was not imported, one for each line at fault


class RefusedError(CoveyError):
    """A rule, a gate or a verification said no, for which a command exits with status 1.

    It has a `cause` and perhaps a `remedy`, as `InputError` does.

        raise RefusedError("this policy has not passed its gates")
    """


class StorageError(InputError):
    """The database or the object store failed. The same request may succeed later."""


@contextmanager
def prefixed(source: object) -> Iterator[None]:
    """Begin the cause of any error in the block with the file or field that it is about."""
    try:
        yield
    except CoveyError as error:
        error.cause = f"{source}: {error.cause}"
        raise
