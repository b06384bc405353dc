"""Derive commands from operations.

`add_commands` gives a group those that its operations name. `printer` gives one of them better
output for people, and `fleet_command` is for a command that takes several steps.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from operator import attrgetter
from pathlib import Path
from types import GenericAlias, ModuleType
from typing import Annotated, Any, Literal, get_origin

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.options import FleetFolder, Json, OutFile, Ray
from covey.cli.shared.output import notify, print_json, print_line, show, table, warn
from covey.cli.shared.target import Server, chosen_server
from covey.core.errors import CoveyError, RefusedError
from covey.core.protocol.gateway import Period
from covey.core.system.files import check
from covey.core.values import Value
from covey.server.api.discovery import operations_of
from covey.server.api.operation import CliCommand, Operation, Q, R, worded
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, RequestField, Upload, parameters_of, read_fields

_TIME = "A day in UTC, or a time with its zone: 2027-01-31T14:00+01:00."
_Since = Annotated[str | None, typer.Option(metavar="TIME", help=_TIME)]
_Until = Annotated[str | None, typer.Option(metavar="TIME", help="A day counts to its end.")]
_Offset = Annotated[int, typer.Option(min=0, metavar="N", help="Skip this many.")]
_Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Show this many.")]
_REQUIRED = inspect.Parameter.empty


@dataclass
class _Printer:
    as_json: Callable[[Any], dict[str, Any]] | None = None
    warnings: Callable[[Any], Iterable[str]] | None = None
    for_people: Callable[[Any], None] | None = None

    def __call__(self, function: Callable[[R], None]) -> Callable[[R], None]:
        self.for_people = function
        return function


_PRINTERS: dict[object, _Printer] = {}


def printer(
    operation: Operation[Q, R],
    as_json: Callable[[R], dict[str, Any]] | None = None,
    warnings: Callable[[R], Iterable[str]] | None = None,
) -> Callable[[Callable[[R], None]], Callable[[R], None]]:
    """Print an operation's result for people with the decorated function.

    `as_json` gives what `--json` prints, where that is not the result. `warnings` go to standard
    error in either case. These also work without a function to decorate.
    """
    _PRINTERS[operation.function] = _Printer(as_json, warnings)
    return _PRINTERS[operation.function]


def fleet_command(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--fleet`, `--server` and `--json`, as the `ApiClient` that it takes first.

    A parameter whose type is a `Value` stands for an option or argument for each of its fields.
    """
    _, *declared = inspect.signature(function).parameters.values()
    return _command(function, declared, function.__name__, function.__doc__)


def add_commands(app: typer.Typer, group: str, module: ModuleType) -> None:
    """Add each command that an operation of this module names in a group, such as `hold`."""
    for operation in operations_of(module):
        if operation.command:
            parent, _, name = operation.command.name.rpartition(" ")
            if parent == group:
                app.command(name)(_command_of(operation, operation.command))


def _command_of(operation: Operation[Any, Any], command: CliCommand) -> Callable[..., None]:
    is_list = issubclass(operation.gives, Page) and issubclass(operation.takes, PageParams)

    def run(client: ApiClient, request: Any, **options: Any) -> None:
        if is_list:
            result = client.pages(operation, request, **options)
            if command.reverse:
                result = result.model_copy(update={"items": result.items[::-1]})
        else:
            result = client.run(operation, request, **options)
        custom = _PRINTERS.get(operation.function, _Printer())
        if custom.warnings:
            warn(*custom.warnings(result))
        if client.as_json:
            fields = custom.as_json(result) if custom.as_json else _json(command, result)
            print_json(fields | {command.out_name: options["out"]} if "out" in options else fields)
        elif custom.for_people:
            custom.for_people(result)
        else:
            _print(command, request, result, options.get("out"))
        if is_list and not client.as_json and len(result.items) < result.total:
            notify("note", f"{len(result.items)} of {result.total}; see --offset and --limit")
        if command.refusal and (reason := command.refusal(result)):
            raise RefusedError(reason)

    declared = [_named("request", operation.takes)]
    if is_list:
        declared += [_named("offset", _Offset, 0), _named("limit", _Limit, command.limit)]
    if operation.gives_file:
        declared.append(_named("out", OutFile))
    if command.takes_ray:
        declared.append(_named("ray", Ray, None))
    return _command(run, declared, "run", command.help or operation.function.__doc__)


def _json(command: CliCommand, result: Value) -> dict[str, Any]:
    fields = result.model_dump(mode="json")
    if isinstance(result, Page):
        del fields["page"]
        return {command.list_name: fields.pop("items")} | fields
    return fields


def _print(command: CliCommand, request: Value, result: Value, out: Path | None) -> None:
    if isinstance(result, Page):
        fields = type(result.items[0]).model_fields if result.items else ()
        columns = command.columns or {name.upper(): name for name in fields}
        cells = [attrgetter(name) for name in columns.values()]
        table(list(columns), ([_joined(cell(item)) for cell in cells] for item in result.items))
    elif out or command.message:
        parts = f"Wrote {out}" if out else "", worded(command.message, request, result, out)
        print_line(". ".join(filter(None, parts)))
    else:
        show({name.replace("_", " ").capitalize(): value for name, value in result})


def _joined(value: object) -> object:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else value


def _command(
    function: Callable[..., None], declared: Sequence[inspect.Parameter], name: str, doc: str | None
) -> Callable[..., None]:
    """A function with the signature from which Typer makes the command."""
    models: dict[str, type[Value]] = {}
    exposed = [_named("context", typer.Context)]
    for parameter in declared:
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Value):
            models[parameter.name] = parameter.annotation
            exposed += _options(parameter.annotation)
        else:
            exposed.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    exposed += [
        _named("fleet", FleetFolder, Path()),
        _named("server", Server, None),
        _named("as_json", Json, False),
    ]

    def command(context: typer.Context, **given: Any) -> None:
        client = ApiClient(given["fleet"], chosen_server(context), given["as_json"])
        values = {parameter.name: given.get(parameter.name) for parameter in declared}
        flags = {param.name: param.opts[0] for param in context.command.params}
        for key, model in models.items():
            values[key] = check(model, read_fields(model, given, flags.__getitem__), "the options")
        try:
            function(client, **values)
        except CoveyError as error:
            if error.remedy and error.remedy.kind == "parameter":
                names = tuple(flags.get(name, name).lstrip("-") for name in error.remedy.names)
                error.remedy = replace(error.remedy, names=names)
            raise

    command.__name__, command.__doc__ = name, doc
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in exposed}
    command.__signature__ = inspect.Signature(exposed)  # type: ignore[attr-defined]
    return command


def _options(model: type[Value]) -> Iterator[inspect.Parameter]:
    for parameter in parameters_of(model):
        if parameter.kind is Period:
            yield from (_named("since", _Since, None), _named("until", _Until, None))
        elif not (issubclass(model, PageParams) and parameter.name in ("page", "size")):
            yield _option(parameter)


def _option(parameter: RequestField) -> inspect.Parameter:
    option, kind = parameter.option, parameter.kind
    if option.choices:
        kind = Literal[option.choices]
    is_enum = inspect.isclass(kind) and issubclass(kind, Enum)
    is_choice = is_enum or (get_origin(kind) is Literal and not parameter.many)
    if kind is Upload:
        kind = Path
    elif kind not in (int, float, bool) and not is_choice:
        kind = str
    default = parameter.field.default if option.default is ... else option.default
    if parameter.field.is_required() and option.default is ...:
        default = _REQUIRED
    elif default in ("", ()):
        default = None
    if isinstance(option, Argument):
        spelling = typer.Argument(metavar=option.metavar, help=option.help)
    else:
        flag = option.flag or f"--{parameter.name.replace('_', '-')}"
        spelling = typer.Option(
            flag, metavar=option.metavar, help=option.help, case_sensitive=False
        )
    annotation = GenericAlias(list, kind) if parameter.many else kind
    return _named(parameter.name, Annotated[annotation, spelling], default)


def _named(name: str, annotation: Any, default: object = _REQUIRED) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)
