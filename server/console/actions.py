"""Derive each operation's route in the API and its form's action, and pages that only show one."""

import json
import mimetypes
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from string import Formatter
from tempfile import TemporaryDirectory
from typing import Annotated, Any, BinaryIO
from urllib.parse import quote

import fastapi
from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from covey.core.errors import InputError
from covey.core.values import Value
from covey.server.api.discovery import modules, operations_of
from covey.server.api.operation import RESULT_HEADER, Form, Operation, Q, R, worded
from covey.server.api.parameters import read_fields
from covey.server.console.context import Context, RequestContext, download
from covey.server.console.routing import Needs, Router


def routers() -> Iterator[Router]:
    for module in modules():
        router, tag = Router(), (module.__doc__ or "").partition(".")[0]
        for operation in operations_of(module):
            needs = _needs(operation)
            router.api(operation.method, operation.path, needs, tag)(_route(operation))
            if operation.form:
                path = operation.form.path or operation.path
                router.form(path, needs)(_action(operation, operation.form))
        yield router


def add_page(
    router: Router, operation: Operation[Q, R], template: str, name: str, path: str = ""
) -> None:
    """Show an operation's result. The template has it as `name`, and the request as `paging`."""

    def page(context: Context, request: Any) -> Response:
        return context.page(template, paging=request, **{name: operation(context.caller, request)})

    page.__annotations__["request"] = Annotated[operation.takes, fastapi.Query()]
    router.page(path or operation.path, _needs(operation))(page)


def add_download(router: Router, operation: Operation[Q, R]) -> None:
    """Let a link fetch the file that an operation gives."""
    router.page(operation.path, _needs(operation))(_route(operation))


def _needs(operation: Operation[Q, R]) -> Needs:
    return operation.scopes[0] if operation.scopes else "a user"


def _file_reply(context: RequestContext, operation: Operation[Q, R], request: Q) -> Response:
    """Run an operation that gives a file. The file is deleted as soon as it is open."""
    with TemporaryDirectory(dir=context.fleet.scratch) as folder:
        result = operation(replace(context.caller, out=Path(folder)), request)
        (path,) = Path(folder).iterdir()
        kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
        headers = dict(download(b"", path.name, kind).headers)
        headers["content-length"] = str(path.stat().st_size)
        headers[RESULT_HEADER] = json.dumps(result.model_dump(mode="json"))
        return StreamingResponse(_chunks(path.open("rb")), headers=headers)


def _route(operation: Operation[Any, Any]) -> Any:
    def route(context: Context, request: Any) -> Any:
        if operation.gives_file:
            return _file_reply(context, operation, request)
        return operation(context.caller, request)

    if not operation.takes.model_fields:
        source = Depends(lambda: operation.takes())
    elif operation.takes_files:
        source = fastapi.Form(media_type="multipart/form-data")
    else:
        source = fastapi.Body() if operation.has_body else fastapi.Query()
    route.__name__, route.__doc__ = operation.function.__name__, operation.function.__doc__
    route.__annotations__["request"] = Annotated[operation.takes, source]
    route.__annotations__["return"] = Response if operation.gives_file else operation.gives
    return route


def _action(operation: Operation[Any, Any], form: Form) -> Any:
    def action(context: Context, entered: Annotated[dict[str, Any], Depends(_entered)]) -> Response:
        request: Value = operation.takes(**read_fields(operation.takes, form.prepare(entered)))
        if operation.gives_file:
            return _file_reply(context, operation, request)
        try:
            result = operation(context.caller, request)
        except InputError as error:
            if not error.faults:
                raise
            return context.result("privacy/faults.html", faults=error.faults)
        if form.template:
            return context.result(form.template, result=result)
        sentence = form.notice or (operation.command.message if operation.command else "")
        page = _Quoting().format(form.page, request=request, result=result)
        notice = worded(sentence, request, result)
        return context.redirect(page, notice and f"{notice.removesuffix('.')}.")

    return action


async def _entered(request: Request) -> dict[str, Any]:
    """A form's fields that are not blank. One that is repeated has a line for each value."""
    entered: dict[str, Any] = {}
    for name, value in (await request.form()).multi_items():
        if not isinstance(value, str):
            if value.filename:
                entered[name] = value
        elif value.strip():
            text = value if "\n" in value else value.strip()
            entered[name] = f"{entered[name]}\n{text}" if name in entered else text
    if (
        "zone" in await request.form()
        and entered.keys() & {"since", "until"}
        and "zone" not in entered
    ):
        raise InputError("choose the time zone of those times")
    return entered


class _Quoting(Formatter):
    """Fills in an address, where any text is then safe."""

    def format_field(self, value: object, format_spec: str) -> str:
        return quote(format(value, format_spec), safe="")


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(2**20), b"")
