"""Users."""

from typing import Annotated, Any

from pydantic import Field

from covey.core.errors import InputError
from covey.core.values import Label, Value
from covey.server.access import credentials, users
from covey.server.access.credentials import Bearer
from covey.server.access.roles import Role, Scope
from covey.server.access.users import User
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Option


class UserName(Value):
    name: Annotated[Label, Argument("With OIDC, their e-mail address.", "NAME")]


class UserRoles(UserName):
    roles: Annotated[
        tuple[Role, ...],
        Field(min_length=1),
        Option("officer, engineer, operator or clip-viewer. Repeat it.", "ROLE", "--role"),
    ]


class SignInLink(Value):
    name: str
    link: str


class RemovedUser(Value):
    removed: str


class UserTokenRequest(UserName):
    scopes: Annotated[
        tuple[Scope, ...], Option("Such as training:read. Repeat it.", "SCOPE", "--scope")
    ]
    label: Annotated[str, Option("What it is for.")] = "command line"
    days: Annotated[float, Option("Until it expires.")] = 90


class UserToken(Value):
    token: str


def _with_roles(entered: dict[str, Any]) -> dict[str, Any]:
    if "roles" not in entered:
        raise InputError(f"choose at least one role: {', '.join(Role)}")
    return entered


@operation("GET", "/me")
def me(caller: Caller, request: Value) -> Bearer:
    """Whose token this is, and its scopes."""
    assert caller.bearer, "it has no command, so a user is calling"
    return caller.bearer


@operation("GET", "/users", Scope.USERS_WRITE, command=CliCommand("user list", list_name="users"))
def list_users(caller: Caller, request: PageParams) -> Page[User]:
    """Show everyone who may sign in, and their roles."""
    with caller.fleet.reading() as connection:
        listed = users.listed(connection)
    return request.of([user for user in listed if request.matches(user.name, *user.roles)])


@operation("GET", "/user", Scope.USERS_WRITE)
def show_user(caller: Caller, request: UserName) -> User:
    """One user's roles."""
    with caller.fleet.reading() as connection:
        return users.find(connection, request.name)


@operation(
    "POST",
    "/users",
    Scope.USERS_WRITE,
    command=CliCommand("user add", "{result.link}"),
    form=Form(template="link_made.html", prepare=_with_roles),
)
def add_user(caller: Caller, request: UserRoles) -> SignInLink:
    """Add a user, and give the link with which they first sign in."""
    user = users.add(caller.fleet, request.name, request.roles)
    return make_link(caller, UserName(name=user.name))


@operation(
    "PUT",
    "/users",
    Scope.USERS_WRITE,
    command=CliCommand("user roles", lambda user: f"{user.name}: {', '.join(user.roles)}"),
    form=Form(
        "/users", "The roles of {result.name} are saved", prepare=_with_roles, path="/user/roles"
    ),
)
def set_roles(caller: Caller, request: UserRoles) -> User:
    """Replace a user's roles. It holds at once, for their sessions and tokens too."""
    return users.set_roles(caller.fleet, request.name, request.roles)


@operation(
    "DELETE",
    "/users",
    Scope.USERS_WRITE,
    command=CliCommand("user remove", "{result.removed} can no longer sign in"),
    form=Form("/users", path="/user/remove"),
)
def remove_user(caller: Caller, request: UserName) -> RemovedUser:
    """Remove a user. Their sessions and tokens end at once."""
    users.remove(caller.fleet, request.name)
    return RemovedUser(removed=request.name)


@operation(
    "POST",
    "/users/link",
    Scope.USERS_WRITE,
    command=CliCommand("user link", "{result.link}"),
    form=Form(template="link_made.html", path="/user/link"),
    in_query=True,
)
def make_link(caller: Caller, request: UserName) -> SignInLink:
    """Give a sign-in link that works once, within a day. It also serves for a lost password."""
    return SignInLink(name=request.name, link=credentials.sign_in_link(caller.fleet, request.name))


# Whoever may make a user's sign-in link can already sign in as them, and make their tokens.
@operation(
    "POST", "/users/token", Scope.USERS_WRITE, command=CliCommand("user token", "{result.token}")
)
def make_token(caller: Caller, request: UserTokenRequest) -> UserToken:
    """Give a new API token for a user. They can revoke it under Account in the console."""
    return UserToken(token=credentials.create_token(caller.fleet, **dict(request)))
