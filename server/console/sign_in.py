"""Signing in and out."""

import math
import re
from typing import Annotated

from fastapi import Form, HTTPException, Response

from covey.core.errors import RefusedError
from covey.server.access import credentials, oidc, users
from covey.server.access.throttle import Throttle
from covey.server.console import navigation
from covey.server.console.context import SESSION, Context, RequestContext
from covey.server.console.routing import Router
from covey.server.settings.console import Provider

router = Router()
Field = Annotated[str, Form(max_length=2048)]
_FLOW = "covey_oidc"
_SPENT = "this link has been used or has expired; ask an operator for a new one"


@router.page("/", "a user")
def first_page(context: Context) -> Response:
    menu = navigation.menu(context.user.scopes)
    return context.redirect(menu[0].path if menu else "/account")


@router.page("/sign-in", "nothing")
def sign_in_page(context: Context, next: str = "/") -> Response:
    return (
        context.redirect(_local(next))
        if context.bearer
        else context.page("sign_in.html", next=next)
    )


@router.form("/sign-in", "nothing")
def sign_in(context: Context, name: Field, password: Field, next: Field = "/") -> Response:
    return begin_session(context, check_password(context, name, password), "password", _local(next))


@router.page("/sign-in/link", "nothing")
def link_page(context: Context, secret: str = "") -> Response:
    """Opening it spends nothing, since a chat or mail program may look at a link first."""
    if (holder := credentials.bearer(context.fleet, "link", secret)) is None:
        raise RefusedError(_SPENT)
    return context.page("sign_in_link.html", name=holder.name, secret=secret)


@router.form("/sign-in/link", "nothing")
def use_link(context: Context, secret: Field) -> Response:
    holder = credentials.bearer(context.fleet, "link", secret)
    if holder is None or not credentials.end(context.fleet, secret):
        raise RefusedError(_SPENT)
    notice = "The link works only once. To sign in again, choose a password under Account."
    menu = navigation.menu(holder.scopes)
    return begin_session(context, holder.name, "link", menu[0].path if menu else "/account", notice)


@router.page("/sign-in/oidc", "nothing")
def to_provider(context: Context) -> Response:
    url, verifier = oidc.begin(*_provider(context))
    context.set_cookie(response := context.redirect(url), _FLOW, verifier, max_age_s=600)
    return response


@router.page("/sign-in/oidc/callback", "nothing")
def from_provider(context: Context, state: str = "", code: str = "") -> Response:
    verifier = context.request.cookies.get(_FLOW, "")
    name = users.by_identity(
        context.fleet, *oidc.finish(*_provider(context), verifier, state, code)
    )
    (response := begin_session(context, name, "oidc", "/")).delete_cookie(_FLOW)
    return response


@router.form("/sign-out", "a user")
def sign_out(context: Context) -> Response:
    credentials.end(context.fleet, context.request.cookies[SESSION])
    (response := context.redirect("/sign-in", "You have signed out.")).delete_cookie(SESSION)
    return response


def check_password(context: RequestContext, name: str, password: str) -> str:
    throttle: Throttle = context.request.app.state.throttle
    address = context.request.client.host if context.request.client else ""
    if wait := throttle.admit(name, address, context.fleet.clock.now()):
        wait_s = math.ceil(wait.total_seconds())
        text = f"too many wrong passwords; try again in {math.ceil(wait_s / 60)} minutes"
        raise HTTPException(429, text, {"retry-after": str(wait_s)})
    if (holder := users.by_password(context.fleet, name, password)) is None:
        raise HTTPException(403, "that name and password do not match")
    throttle.forgive(name, address)
    return holder


def begin_session(
    context: RequestContext, name: str, method: str, path: str, notice: str = ""
) -> Response:
    response = context.redirect(path, notice)
    context.set_cookie(response, SESSION, credentials.open_session(context.fleet, name, method))
    return response


def _provider(context: RequestContext) -> tuple[Provider, str]:
    if (settings := context.fleet.settings.console).oidc is None:
        raise HTTPException(404, "this fleet has no [console.oidc] table in fleet.toml")
    return settings.oidc, f"{settings.origin}/sign-in/oidc/callback"


def _local(path: str) -> str:
    return path if re.fullmatch(r"/(?!/)[!-\[\]-~]*", path) else "/"
