"""Users, and one's own password and tokens."""

from typing import Annotated

from fastapi import Form, Response

from covey.core.errors import InputError
from covey.core.values import Value
from covey.server.access import credentials, users
from covey.server.access.credentials import Bearer
from covey.server.access.roles import Role, Scope
from covey.server.access.users import User
from covey.server.api.paging import Page
from covey.server.console.routing import Router, Windowed
from covey.server.console.sign_in import Field, begin_session, check_password
from covey.server.console.visit import Visiting

area = Router("Users")
Choices = Annotated[list[str], Form(default_factory=list)]


class SignInLink(Value):
    name: str
    link: str


@area.api("GET", "/me", "a user")
def me(visit: Visiting) -> Bearer:
    """Whose token this is, and its scopes."""
    return visit.user


@area.api("GET", "/users", Scope.USERS_WRITE)
def list_users(visit: Visiting, window: Windowed) -> Page[User]:
    """Everyone who may sign in."""
    with visit.fleet.reading() as connection:
        found = users.listed(connection)
    return window.of([user for user in found if window.matches(user.name, *user.roles)])


@area.api("POST", "/users", Scope.USERS_WRITE)
def add_user(visit: Visiting, user: User) -> SignInLink:
    """Add a user, and get the link with which they first sign in."""
    return make_link(visit, users.add(visit.fleet, user.name, user.roles).name)


@area.api("PUT", "/users", Scope.USERS_WRITE)
def set_roles(visit: Visiting, user: User) -> User:
    """Replace a user's roles. It holds at once, for their sessions and tokens too."""
    return users.set_roles(visit.fleet, user.name, user.roles)


@area.api("DELETE", "/users", Scope.USERS_WRITE)
def remove_user(visit: Visiting, name: str) -> None:
    """Remove a user, with their sessions and tokens."""
    users.remove(visit.fleet, name)


@area.api("POST", "/users/link", Scope.USERS_WRITE)
def make_link(visit: Visiting, name: str) -> SignInLink:
    """A sign-in link that works once, within a day."""
    return SignInLink(name=name, link=credentials.sign_in_link(visit.fleet, name))


@area.page("/users", Scope.USERS_WRITE)
def users_page(visit: Visiting, window: Windowed) -> Response:
    return visit.page("users.html", users=list_users(visit, window), window=window)


@area.page("/user", Scope.USERS_WRITE)
def user_page(visit: Visiting, name: str) -> Response:
    with visit.fleet.reading() as connection:
        return visit.page("user.html", user=users.find(connection, name))


@area.form("/users", Scope.USERS_WRITE)
def add_user_form(visit: Visiting, name: Field, roles: Choices) -> Response:
    return visit.result("link_made.html", made=add_user(visit, _user(name, roles)))


@area.form("/user/roles", Scope.USERS_WRITE)
def roles_form(visit: Visiting, name: Field, roles: Choices) -> Response:
    set_roles(visit, _user(name, roles))
    return visit.done("/users", f"The roles of {name} are saved.")


@area.form("/user/link", Scope.USERS_WRITE)
def link_form(visit: Visiting, name: Field) -> Response:
    return visit.result("link_made.html", made=make_link(visit, name))


@area.form("/user/remove", Scope.USERS_WRITE)
def remove_form(visit: Visiting, name: Field) -> Response:
    remove_user(visit, name)
    return visit.done("/users", f"{name} can no longer sign in.")


@area.page("/account", "a user")
def account_page(visit: Visiting) -> Response:
    with visit.fleet.reading() as connection:
        return visit.page("account.html", tokens=credentials.tokens(connection, visit.user.name))


@area.form("/account/password", "a user")
def password_form(visit: Visiting, new: Field, again: Field, old: Field = "") -> Response:
    """A session that began with a link may set one afresh."""
    name = visit.user.name
    if new != again:
        raise InputError("the two new passwords differ")
    if visit.user.label != "link":
        check_password(visit, name, old)
    users.set_password(visit.fleet, name, new)
    notice = "Your password is saved, and your other sessions have ended."
    return begin_session(visit, name, "password", "/account", notice)


@area.form("/account/tokens", "a user")
def token_form(
    visit: Visiting, label: Field, scopes: Choices, days: Annotated[float, Form()] = 90
) -> Response:
    token = credentials.create_token(visit.fleet, visit.user.name, label.strip(), scopes, days)
    return visit.result("token_made.html", token=token)


@area.form("/account/tokens/revoke", "a user")
def revoke_form(visit: Visiting, token: Field) -> Response:
    credentials.revoke_token(visit.fleet, visit.user.name, token)
    return visit.done("/account", "The token is revoked.")


def _user(name: str, roles: list[str]) -> User:
    if not roles:
        raise InputError(f"choose at least one role: {', '.join(Role)}")
    return User.model_validate({"name": name.strip(), "roles": roles})
