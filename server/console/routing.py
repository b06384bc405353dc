"""Routes that cannot be declared without saying who may use them.

A page takes the session's cookie, and a form its CSRF token too. The API takes only a bearer token.
A guard runs before the body is read.
"""

import secrets
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from fastapi import HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from covey.server.access import credentials
from covey.server.access.roles import Scope
from covey.server.api.operation import API, Method
from covey.server.api.paging import PageParams
from covey.server.console.context import GUEST, SESSION, RequestContext, csrf_token
from covey.server.fleet import Fleet

Needs: TypeAlias = Scope | Literal["a user", "nothing"]
F = TypeVar("F", bound=Callable[..., Any])


class Guarded(APIRoute):
    needs: Needs

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            context = request.state.context = await run_in_threadpool(identify, request)
            if isinstance(self.needs, Scope):
                context.caller.require(self.needs)
            elif self.needs != "nothing":
                _ = context.user
            if request.method != "GET" and not self.path.startswith(API):
                await _require_own_form(context)
            elif self.needs is Scope.CLIPS_VIEW and not _is_from_here(request, "none"):
                raise HTTPException(403, "a link on another site cannot open a clip in your name")
            return await handle(request)

        return guarded


class Router:
    """The routes of one part of the console."""

    def __init__(self) -> None:
        self.routes: list[Guarded] = []

    def api(self, method: Method, path: str, needs: Needs, tag: str) -> Callable[[F], F]:
        extra = {"security": [{"token": [needs] if isinstance(needs, Scope) else []}]}
        return self._route(method, API + path, needs, tags=[tag], openapi_extra=extra)

    def page(self, path: str, needs: Needs) -> Callable[[F], F]:
        return self._route("GET", path, needs, include_in_schema=False)

    def form(self, path: str, needs: Needs) -> Callable[[F], F]:
        return self._route("POST", path, needs, include_in_schema=False)

    def _route(self, method: str, path: str, needs: Needs, **options: Any) -> Callable[[F], F]:
        def add(function: F) -> F:
            route = Guarded(path, function, methods=[method], **options)
            route.needs = needs
            self.routes.append(route)
            return function

        return add


Paging = Annotated[PageParams, Query()]


def identify(request: Request) -> RequestContext:
    fleet: Fleet = request.app.state.fleet
    bearer = None
    if request.url.path.startswith(f"{API}/"):
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            bearer = credentials.bearer(fleet, "token", secret.strip())
    elif SESSION in request.cookies:
        bearer = credentials.bearer(fleet, "session", request.cookies[SESSION])
    return RequestContext(request, fleet.acting(bearer.name) if bearer else fleet, bearer)


async def _require_own_form(context: RequestContext) -> None:
    request = context.request
    cookie = request.cookies.get(SESSION if context.bearer else GUEST)
    given = str((await request.form(max_files=4)).get("csrf", "")).encode(errors="replace")
    is_signed = cookie and secrets.compare_digest(given, csrf_token(cookie).encode())
    if not (is_signed and _is_from_here(request)):
        raise HTTPException(403, "this form is out of date, or from another site; reload the page")


def _is_from_here(request: Request, *also: str) -> bool:
    return request.headers.get("sec-fetch-site", "same-origin") in ("same-origin", *also)
