"""Sessions, sign-in links and API tokens. Only the hash of a secret is stored."""

import secrets
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from pydantic import Field
from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Ledger
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import check
from covey.core.values import Label, Value, sha256
from covey.server.access import users
from covey.server.access.roles import Role, Scope, scopes_of
from covey.server.fleet import Fleet, staff
from covey.server.storage.tables.users import credentials
from covey.server.storage.tables.users import users as users_table

Kind: TypeAlias = Literal["session", "link", "token"]
LINK_LIFE = timedelta(hours=24)
_ID_DIGITS = 12


class Bearer(Value):
    """The user whom a session, link or token stands for."""

    name: str
    roles: tuple[Role, ...]
    scopes: frozenset[Scope]
    label: str  # a token's, or how a session began


class TokenRequest(Value):
    label: Label
    scopes: tuple[Scope, ...] = Field(min_length=1)
    days: float = Field(default=90, gt=0, le=366)


class TokenInfo(Value):
    id: str
    label: str
    scopes: tuple[Scope, ...]
    expires: datetime


def bearer(fleet: Fleet, kind: Kind, secret: str) -> Bearer | None:
    """A token never has more scopes than its holder has now."""
    query = select(credentials, users_table.c.roles).join_from(credentials, users_table)
    query = query.where(credentials.c.sha256 == _digest(secret), credentials.c.kind == kind)
    with fleet.reading() as connection:
        row = connection.execute(query.where(credentials.c.expires > fleet.clock.now())).first()
    if row is None:
        return None
    scopes = scopes_of(row.roles) & frozenset(row.scopes if kind == "token" else Scope)
    return Bearer(name=row.holder, roles=row.roles, scopes=scopes, label=row.label)


def open_session(fleet: Fleet, name: str, method: str) -> str:
    life = timedelta(hours=fleet.settings.console.session_hours)
    with fleet.transaction() as ledger:
        ledger.append("user.signed_in", staff(name), method=method)
        return _issue(ledger, "session", name, life, method)


def sign_in_link(fleet: Fleet, name: str) -> str:
    """It works once, and replaces any earlier one."""
    with fleet.transaction() as ledger:
        name = users.find(ledger.connection, name).name
        ledger.connection.execute(credentials.delete().filter_by(holder=name, kind="link"))
        ledger.append("user.link_made", staff(name))
        secret = _issue(ledger, "link", name, LINK_LIFE, "")
    return f"{fleet.settings.console.origin}/sign-in/link?secret={secret}"


def end(fleet: Fleet, secret: str) -> bool:
    """End a session, link or token. Returns False if it had already ended."""
    with fleet.transaction() as ledger:
        delete = credentials.delete().filter_by(sha256=_digest(secret))
        return bool(ledger.connection.execute(delete).rowcount)


def create_token(
    fleet: Fleet, name: str, label: str, scopes: Collection[str], days: float = 90
) -> str:
    request = check(
        TokenRequest, {"label": label, "scopes": sorted(set(scopes)), "days": days}, "the token"
    )
    with fleet.transaction() as ledger:
        user = users.find(ledger.connection, name)
        if missing := sorted(set(request.scopes) - scopes_of(user.roles)):
            raise RefusedError(f"{user.name} has no role that gives {', '.join(missing)}")
        ledger.append("token.created", staff(user.name), scopes=request.scopes)
        life = timedelta(days=request.days)
        return _issue(ledger, "token", user.name, life, request.label, request.scopes)


def tokens(fleet: Fleet, name: str) -> list[TokenInfo]:
    with fleet.reading() as connection:
        return _tokens(connection, name)


def _tokens(connection: Connection, name: str) -> list[TokenInfo]:
    query = select(credentials).filter_by(holder=users.find(connection, name).name, kind="token")
    return [
        TokenInfo(
            id=row.sha256[:_ID_DIGITS], label=row.label, scopes=row.scopes, expires=row.expires
        )
        for row in connection.execute(query.order_by(credentials.c.expires))
    ]


def revoke_token(fleet: Fleet, name: str, token_id: str) -> None:
    with fleet.transaction() as ledger:
        if token_id not in {token.id for token in _tokens(ledger.connection, name)}:
            raise InputError(f"{name} has no token {token_id!r}")
        ledger.connection.execute(
            credentials.delete().where(credentials.c.sha256.startswith(token_id))
        )
        ledger.append("token.revoked", staff(name))


def _issue(
    ledger: Ledger,
    kind: Kind,
    name: str,
    life: timedelta,
    label: str,
    scopes: Collection[Scope] = (),
) -> str:
    secret, now = f"covey_{secrets.token_urlsafe(32)}", ledger.clock.now()
    row = {"kind": kind, "holder": name, "label": label, "scopes": list(scopes)}
    ledger.connection.execute(credentials.delete().where(credentials.c.expires <= now))
    ledger.connection.execute(
        credentials.insert(), row | {"sha256": _digest(secret), "expires": now + life}
    )
    return secret


def _digest(secret: str) -> str:
    return sha256(secret.encode(errors="replace"))
