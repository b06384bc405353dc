"""An operation's parameters are the fields of a `Value`, annotated with what is defined here.

A field may be text, a number, a flag, a choice, a `date`, a tuple of these, a `TimePeriod` (entered
as `since` and `until`) or an `Upload`. With any other field, the command has to be written by hand.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, BinaryIO, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, AwareDatetime, Field, GetJsonSchemaHandler
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import CoreSchema, core_schema

from covey.core.data.periods import read_period
from covey.core.protocol.gateway import Period
from covey.core.text import dates
from covey.core.values import Value
from covey.server.access.roles import Scope

MAX_REQUEST_BYTES = 64 * 2**20  # over HTTP, with all its files


@dataclass(frozen=True)
class Option:
    """A parameter's help, and how a command spells it if not as `--its-name`."""

    help: str = ""
    metavar: str | None = None
    flag: str | None = None
    default: object = ...  # a command's, where that is not the API's
    read: Callable[[str], object] | None = None  # from what is typed into a form or a command
    choices: tuple[str, ...] = ()  # a command's, if `read` turns those into the field's

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return handler(schema) | ({"description": self.help} if self.help else {})


class Argument(Option):
    """A parameter that a command takes by position."""


@dataclass(frozen=True)
class Requires:
    """A further scope, which the caller needs in order to give this parameter."""

    scope: Scope


@dataclass(frozen=True)
class Upload:
    """A file that the caller gives: a path to a command, or part of a multipart request."""

    name: str
    source: Path | BinaryIO

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else self.name

    def open(self, mode: Literal["rb"], /) -> AbstractContextManager[BinaryIO]:
        """Read it from its start."""
        if isinstance(self.source, Path):
            return self.source.open(mode)
        self.source.seek(0)
        return nullcontext(self.source)  # the web framework closes it

    @classmethod
    def of(cls, given: Any) -> "Upload":
        """From a path, or from a web framework's uploaded file. Never from text."""
        if isinstance(given, cls):
            return given
        if isinstance(given, Path):
            return cls(given.name, given)
        if not hasattr(given, "filename"):
            raise ValueError("send a file")
        return cls((given.filename or "the file")[-100:], given.file)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.of)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, Any]:
        return {"type": "string", "format": "binary"}


def _in_the_calendar(time: datetime) -> datetime:
    """At its very ends, a change of zone overflows."""
    if not 1970 <= time.year < 9999:
        raise ValueError("give a year from 1970 to 9998, or leave an open end out")
    return time


def _ends_in_the_calendar(period: Period) -> Period:
    for end in filter(None, (period.since, period.until)):
        _in_the_calendar(end)
    return period


BY = Option("You, for the ledger. By default your login.", "NAME")
By = Annotated[str | None, BY]
Id = Annotated[int, Field(ge=1, le=2**31 - 2)]
LocalPath = Annotated[Path, SkipJsonSchema()]  # only a command beside the fleet may give one
Timestamp = Annotated[AwareDatetime, AfterValidator(_in_the_calendar)]
TimePeriod = Annotated[Period, AfterValidator(_ends_in_the_calendar)]


@dataclass(frozen=True)
class RequestField:
    """A field, as a form or a command sees it."""

    name: str
    kind: Any  # of one value, without its constraints
    many: bool
    field: FieldInfo

    @property
    def option(self) -> Option:
        return next((mark for mark in self.field.metadata if isinstance(mark, Option)), Option())


def parameters_of(model: type[Value]) -> Iterator[RequestField]:
    for name, field in model.model_fields.items():
        kind, many = field.annotation, False
        while (origin := get_origin(kind)) in (Annotated, Union, UnionType, tuple):
            many = many or origin is tuple
            kind = next(inner for inner in get_args(kind) if inner is not NoneType)
        yield RequestField(name, kind, many, field)


def read_fields(
    model: type[Value], entered: Mapping[str, Any], spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """The fields of a model, from what a person typed. `spell` names a field as they know it."""
    fields: dict[str, Any] = {}
    for parameter in parameters_of(model):
        value = entered.get(parameter.name)
        if parameter.kind is Period:
            since, until = entered.get("since"), entered.get("until")
            value = read_period(since, until, entered.get("zone"), spell)
        elif parameter.option.read and isinstance(value, str):
            value = parameter.option.read(value)
        elif parameter.kind is date and value is not None:
            value = dates.read_day(value, spell(parameter.name))
        elif parameter.many and isinstance(value, str):
            value = lines(value)
        if value is not None:
            fields[parameter.name] = value
    return fields


def lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.splitlines())))


def robot_names(text: str) -> tuple[str, ...]:
    """They have no spaces or commas, so either may stand between them."""
    return tuple(text.replace(",", " ").split())
