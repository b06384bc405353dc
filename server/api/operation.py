"""The declaration of an operation: a function from a caller and one value to another value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeAlias, TypeVar, get_type_hints

from pydantic import BaseModel

from covey.core.errors import InputError, give
from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.parameters import Requires, Upload, parameters_of

API = "/api/v1"
RESULT_HEADER = "x-covey-result"  # the result as JSON, when the body is a file
Method: TypeAlias = Literal["GET", "POST", "PUT", "DELETE"]
Sentence: TypeAlias = str | Callable[[Any], str]
"""A format with the fields `{request}`, `{result}` and `{out}`, or a function of the result."""
Q = TypeVar("Q", bound=Value)
R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True)
class CliCommand:
    """An operation's command. Without `message` or `columns` it prints the result's fields."""

    name: str  # as typed after `covey`
    message: Sentence = ""
    help: str = ""  # if not the function's docstring
    refusal: Callable[[Any], str | None] | None = None  # a reason for exit status 1, after printing
    takes_ray: bool = False  # a local --ray, which becomes `Caller.ray`
    out_name: str = "out"  # the key of --out in the JSON, if the operation gives a file
    # The rest is for a list.
    list_name: str = "items"  # its key in the JSON
    columns: Mapping[str, str] = field(default_factory=dict)  # each heading's attribute
    limit: int | None = None  # the default of --limit
    reverse: bool = False  # print the last item first


@dataclass(frozen=True)
class Form:
    """An operation's action in the console.

    It goes on to `page`, or shows `template` under the form, or downloads the operation's file.
    """

    page: str = ""  # a format, like a `Sentence`
    notice: Sentence = ""  # to show on that page, if not the command's message
    template: str = ""  # it is given `result`
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict  # for fields that are no parameters
    path: str = ""  # if not the operation's


@dataclass(frozen=True)
class Operation(Generic[Q, R]):
    """Call it to run it here. It checks the caller's scopes first."""

    function: Callable[[Caller, Q], R]
    takes: type[Q]
    gives: type[R]
    method: Method
    path: str
    scopes: tuple[Scope, ...]
    command: CliCommand | None
    form: Form | None
    slow: bool
    gives_file: bool
    in_query: bool

    def __call__(self, caller: Caller, request: Q) -> R:
        for scope in self.scopes:
            caller.require(scope)
        for parameter in parameters_of(self.takes):
            if not getattr(request, parameter.name):
                continue
            if parameter.kind is Path and caller.bearer:
                remedy = give("leave out {}, or run this beside the fleet", parameter.name)
                raise InputError("a server reads no path that a caller names", remedy)
            for mark in parameter.field.metadata:
                if isinstance(mark, Requires):
                    caller.require(mark.scope)
        return self.function(caller, request)

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT") and not self.in_query

    @property
    def takes_files(self) -> bool:
        return any(parameter.kind is Upload for parameter in parameters_of(self.takes))


def operation(
    method: Method,
    path: str,
    *scopes: Scope,
    command: CliCommand | None = None,
    form: Form | None = None,
    slow: bool = False,
    gives_file: bool = False,
    in_query: bool = False,
) -> Callable[[Callable[[Caller, Q], R]], Operation[Q, R]]:
    """Declare a function of `caller` and `request` as an operation.

    The caller needs all of `scopes`; with none, any user may call it. A `slow` operation has no
    time limit over HTTP. One that `gives_file` writes it to `caller.output(name)`. The file is then
    the reply, of any size, and the result travels in a header, so keep that to a few facts.
    `in_query` puts a POST's parameters in the address, as those of a GET or a DELETE are.
    """

    def declare(function: Callable[[Caller, Q], R]) -> Operation[Q, R]:
        _, takes, gives = get_type_hints(function).values()
        return Operation(
            function, takes, gives, method, path, scopes, command, form, slow, gives_file, in_query
        )

    return declare


def worded(sentence: Sentence, request: Value, result: BaseModel, out: Path | None = None) -> str:
    if callable(sentence):
        return sentence(result)
    return sentence.format(request=request, result=result, out=out)
