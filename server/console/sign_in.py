"""Signing in and out."""

import math
import re
from typing import Annotated

from fastapi import Form, HTTPException, Response

from covey.core.errors import RefusedError
from covey.server.access import credentials, oidc, users
from covey.server.access.throttle import Throttle
from covey.server.console import navigation
from covey.server.console.routing import Router
from covey.server.console.visit import SESSION, RequestContext, Visiting
from covey.server.settings.console import Provider

area = Router("Signing in")
Field = Annotated[str, Form(max_length=2048)]
_FLOW = "covey_oidc"
_SPENT = "this link has been used or has expired; ask an operator for a new one"


@area.page("/", "a user")
def home(visit: Visiting) -> Response:
    menu = navigation.menu(visit.user.scopes)
    return visit.done(menu[0].path if menu else "/account")


@area.page("/sign-in", "nothing")
def sign_in_page(visit: Visiting, next: str = "/") -> Response:
    return visit.done(_local(next)) if visit.bearer else visit.page("sign_in.html", next=next)


@area.form("/sign-in", "nothing")
def sign_in(visit: Visiting, name: Field, password: Field, next: Field = "/") -> Response:
    return begin_session(visit, check_password(visit, name, password), "password", _local(next))


@area.page("/sign-in/link", "nothing")
def link_page(visit: Visiting, secret: str = "") -> Response:
    """Opening it spends nothing, since a chat or mail program may look at a link first."""
    if (found := credentials.bearer(visit.fleet, "link", secret)) is None:
        raise RefusedError(_SPENT)
    return visit.page("sign_in_link.html", name=found.name, secret=secret)


@area.form("/sign-in/link", "nothing")
def use_link(visit: Visiting, secret: Field) -> Response:
    found = credentials.bearer(visit.fleet, "link", secret)
    if found is None or not credentials.end(visit.fleet, secret):
        raise RefusedError(_SPENT)
    notice = "The link works only once. To sign in again, choose a password under Account."
    menu = navigation.menu(found.scopes)
    return begin_session(visit, found.name, "link", menu[0].path if menu else "/account", notice)


@area.page("/sign-in/oidc", "nothing")
def to_provider(visit: Visiting) -> Response:
    url, verifier = oidc.begin(*_provider(visit))
    visit.set_cookie(response := visit.done(url), _FLOW, verifier, max_age_s=600)
    return response


@area.page("/sign-in/oidc/callback", "nothing")
def from_provider(visit: Visiting, state: str = "", code: str = "") -> Response:
    verifier = visit.request.cookies.get(_FLOW, "")
    name = users.by_identity(visit.fleet, *oidc.finish(*_provider(visit), verifier, state, code))
    (response := begin_session(visit, name, "oidc", "/")).delete_cookie(_FLOW)
    return response


@area.form("/sign-out", "a user")
def sign_out(visit: Visiting) -> Response:
    credentials.end(visit.fleet, visit.request.cookies[SESSION])
    (response := visit.done("/sign-in", "You have signed out.")).delete_cookie(SESSION)
    return response


def check_password(visit: RequestContext, name: str, password: str) -> str:
    throttle: Throttle = visit.request.app.state.throttle
    address = visit.request.client.host if visit.request.client else ""
    if wait := throttle.admit(name, address, visit.fleet.clock.now()):
        wait_s = math.ceil(wait.total_seconds())
        text = f"too many wrong passwords; try again in {math.ceil(wait_s / 60)} minutes"
        raise HTTPException(429, text, {"retry-after": str(wait_s)})
    if (found := users.by_password(visit.fleet, name, password)) is None:
        raise HTTPException(403, "that name and password do not match")
    throttle.forgive(name, address)
    return found


def begin_session(
    visit: RequestContext, name: str, method: str, path: str, notice: str = ""
) -> Response:
    response = visit.done(path, notice)
    visit.set_cookie(response, SESSION, credentials.open_session(visit.fleet, name, method))
    return response


def _provider(visit: RequestContext) -> tuple[Provider, str]:
    if (settings := visit.fleet.settings.console).oidc is None:
        raise HTTPException(404, "this fleet has no [console.oidc] table in fleet.toml")
    return settings.oidc, f"{settings.origin}/sign-in/oidc/callback"


def _local(path: str) -> str:
    return path if re.fullmatch(r"/(?!/)[!-\[\]-~]*", path) else "/"
