"""Put the console together: its routers, its errors, and the headers of every answer."""

import logging
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from covey.core.errors import CoveyError, InputError, RefusedError, StorageError
from covey.core.values import describe
from covey.server.access.throttle import Throttle
from covey.server.api.caller import ForbiddenError
from covey.server.api.operation import API
from covey.server.api.parameters import MAX_REQUEST_BYTES
from covey.server.console import (
    account,
    actions,
    operating,
    privacy,
    reference,
    sign_in,
    wording,
)
from covey.server.console.context import FROM_SCRIPT, RequestContext
from covey.server.console.learning import clips, evidence, launch, rollout, runs
from covey.server.console.routing import identify
from covey.server.console.templating import link
from covey.server.fleet import Fleet
from covey.server.rights.background import ReportTasks

ROUTERS = (
    sign_in.router,
    *actions.routers(),
    privacy.router,
    runs.router,
    launch.router,
    clips.router,
    evidence.router,
    rollout.router,
    operating.router,
    account.router,
    reference.router,
)
_GUEST_BODY_BYTES = 2**16
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; media-src 'self'; connect-src 'self'; frame-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
}
_log = logging.getLogger(__name__)


def console(fleet: Fleet) -> FastAPI:
    app = FastAPI(
        title="Covey",
        version=version("covey"),
        openapi_url=None,
        routes=[route for router in ROUTERS for route in router.routes],
    )
    for kind in HTTPException, RequestValidationError, ValidationError, InputError, RefusedError:
        app.add_exception_handler(kind, _error_reply)
    app.add_exception_handler(Exception, _error_reply)
    app.state.fleet, app.state.throttle = fleet, Throttle()
    app.state.report_tasks = ReportTasks()
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.add_middleware(_LimitsAndHeaders)
    return app


class _LimitsAndHeaders:
    """Bounds what comes in, and adds the headers to what goes out."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = _GUEST_BODY_BYTES if scope["path"].startswith("/sign-in") else MAX_REQUEST_BYTES
        announced, received = Headers(scope=scope).get("content-length", ""), 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if max(received, int(announced) if announced.isdecimal() else 0) > limit:
                raise HTTPException(413, f"that is larger than the limit of {limit:,} bytes")
            return message

        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                _protect(MutableHeaders(scope=message), scope["path"])
            await send(message)

        return await self._app(scope, bounded, guarded)


def _protect(headers: MutableHeaders, path: str) -> None:
    for name, value in _HEADERS.items():
        headers.setdefault(name, value)
    headers["cache-control"] = "no-cache" if path.startswith("/static/") else "no-store"


def _error_reply(request: Request, error: Exception) -> Response:
    status, text = _status_and_text(error)
    is_api = request.url.path.startswith(f"{API}/")
    details: dict[str, object] = {}
    if isinstance(error, CoveyError) and error.remedy:
        text = wording.for_api(error) if is_api else wording.for_page(error)
        details = {"cause": error.cause, "remedy": asdict(error.remedy)} if is_api else {}
    if is_api and isinstance(error, InputError) and error.faults:
        details["faults"] = list(error.faults)
    if is_api or FROM_SCRIPT in request.headers:
        if status == 401 and FROM_SCRIPT in request.headers:
            text = "your session has ended; sign in in another tab, then reload this page"
        elif status == 401:
            text = "give a valid token, as `Authorization: Bearer TOKEN`"
        response: Response = JSONResponse({"error": text} | details, status)
    elif status == 401:
        query = request.url.query
        address = f"{request.url.path}?{query}" if query else request.url.path
        back = address if request.method == "GET" and address != "/" else None
        response = _context_of(request, status).redirect(link("/sign-in", next=back))
    else:
        response = _context_of(request, status).page("error.html", status, code=status, text=text)
    response.headers.update(getattr(error, "headers", None) or {})
    _protect(response.headers, "")
    return response


def _context_of(request: Request, status: int) -> RequestContext:
    if context := getattr(request.state, "context", None):
        return context  # type: ignore[no-any-return]
    if status >= 500:  # the database may be what failed
        return RequestContext(request, request.app.state.fleet, None)
    return identify(request)


def _status_and_text(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            faults = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()]
            return 400, describe(faults)
        case ValidationError():
            return 400, describe(error)
        case ForbiddenError():
            return 403, str(error)
        case StorageError():
            return 503, str(error)
        case InputError():
            return 400, str(error)
        case RefusedError():
            return 409, str(error)
    _log.error("a request failed", exc_info=error)
    return 500, "the server failed; its log says where"
