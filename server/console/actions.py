"""Derive each operation's route in the API, and its form's action."""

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
from covey.server.api.parameters import as_typed
from covey.server.console.context import Context, RequestContext, download
from covey.server.console.routing import Needs, Router


def routers() -> Iterator[Router]:
    for module in modules():
        router = Router((module.__doc__ or "").partition(".")[0])
        for operation in operations_of(module):
            needs: Needs = operation.scopes[0] if operation.scopes else "a user"
            router.api(operation.method, operation.path, needs)(_route(operation))
            if operation.form:
                path = operation.form.path or operation.path
                router.form(path, needs)(_action(operation, operation.form))
        yield router


def file_reply(context: RequestContext, operation: Operation[Q, R], request: Q) -> Response:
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
            return file_reply(context, operation, request)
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
    def action(context: Context, typed: Annotated[dict[str, Any], Depends(_typed)]) -> Response:
        request: Value = operation.takes(**as_typed(operation.takes, form.prepare(typed)))
        if operation.gives_file:
            return file_reply(context, operation, request)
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
        return context.done(page, notice and f"{notice.removesuffix('.')}.")

    return action


async def _typed(request: Request) -> dict[str, Any]:
    """A form's fields that are not blank. One that is repeated has a line for each value."""
    typed: dict[str, Any] = {}
    for name, value in (await request.form()).multi_items():
        if not isinstance(value, str):
            if value.filename:
                typed[name] = value
        elif value.strip():
            text = value if "\n" in value else value.strip()
            typed[name] = f"{typed[name]}\n{text}" if name in typed else text
    if "zone" in await request.form() and typed.keys() & {"since", "until"} and "zone" not in typed:
        raise InputError("choose the time zone of those times")
    return typed


class _Quoting(Formatter):
    """Fills in an address, where any text is then safe."""

    def format_field(self, value: object, format_spec: str) -> str:
        return quote(format(value, format_spec), safe="")


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(2**20), b"")
