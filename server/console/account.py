"""One's own password and tokens. They take a session, so the API has none of this."""

from typing import Annotated

from fastapi import Form, Response

from covey.core.errors import InputError
from covey.server.access import credentials, users
from covey.server.console.context import Context
from covey.server.console.routing import Router
from covey.server.console.sign_in import Field, begin_session, check_password

router = Router()
Choices = Annotated[list[str], Form(default_factory=list)]


@router.page("/account", "a user")
def account_page(context: Context) -> Response:
    return context.page("account.html", tokens=credentials.tokens(context.fleet, context.user.name))


@router.form("/account/password", "a user")
def password_form(context: Context, new: Field, again: Field, old: Field = "") -> Response:
    """A session that began with a link may set one afresh."""
    name = context.user.name
    if new != again:
        raise InputError("the two new passwords differ")
    if context.user.label != "link":
        check_password(context, name, old)
    users.set_password(context.fleet, name, new)
    notice = "Your password is saved, and your other sessions have ended."
    return begin_session(context, name, "password", "/account", notice)


@router.form("/account/tokens", "a user")
def token_form(
    context: Context, label: Field, scopes: Choices, days: Annotated[float, Form()] = 90
) -> Response:
    token = credentials.create_token(context.fleet, context.user.name, label.strip(), scopes, days)
    return context.result("token_made.html", token=token)


@router.form("/account/tokens/revoke", "a user")
def revoke_form(context: Context, token: Field) -> Response:
    credentials.revoke_token(context.fleet, context.user.name, token)
    return context.redirect("/account", "The token is revoked.")
