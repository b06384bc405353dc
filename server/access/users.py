"""The people who may sign in. The journal keeps them too, so a restore readmits nobody."""

import os
import threading
from collections.abc import Collection, Sequence
from functools import cache
from typing import Annotated, Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from pydantic import AfterValidator, Field
from sqlalchemy import Connection, select

from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.core.errors import InputError, RefusedError, see
from covey.core.system.files import check
from covey.core.values import Label, Value
from covey.server.access.roles import Role
from covey.server.fleet import Fleet, staff
from covey.server.storage.tables.users import credentials, users

SHORTEST_PASSWORD, LONGEST_PASSWORD = 12, 1024
_hashing = threading.Semaphore(2)  # each takes 64 MiB


class User(Value):
    name: Annotated[Label, AfterValidator(str.lower)]
    roles: tuple[Role, ...] = Field(min_length=1)


class _Account(User):
    format: Literal[1] = 1
    password: str | None = None
    identity: str | None = None


_ACCOUNTS = EntryKind("users", _Account)


def listed(connection: Connection) -> list[User]:
    rows = connection.execute(select(users).order_by(users.c.name))
    return [User(name=row.name, roles=row.roles) for row in rows]


def find(connection: Connection, name: str) -> User:
    account = _required(connection, name)
    return User(name=account.name, roles=account.roles)


def add(fleet: Fleet, name: str, roles: Collection[str]) -> User:
    """They sign in by a link and choose a password, or through the OIDC provider."""
    user = check(User, {"name": name, "roles": sorted(set(roles))}, "the user")
    with fleet.transaction() as ledger:
        if _account(ledger.connection, user.name):
            raise InputError(f"there is already a user named {user.name!r}")
        _store(ledger, _Account(**dict(user)), "user.added")
    return user


def set_roles(fleet: Fleet, name: str, roles: Collection[str]) -> User:
    user = check(User, {"name": name, "roles": sorted(set(roles))}, "the user")
    with fleet.transaction() as ledger:
        account = _required(ledger.connection, name)
        if Role.OPERATOR not in user.roles:
            _keep_an_operator(fleet, ledger.connection, account)
        _store(ledger, account.model_copy(update={"roles": user.roles}), "user.changed")
    return user


def remove(fleet: Fleet, name: str) -> None:
    """Their sessions and tokens end at once."""
    with fleet.transaction() as ledger:
        account = _required(ledger.connection, name)
        _keep_an_operator(fleet, ledger.connection, account)
        fleet.journal.discard(_ACCOUNTS, account.name)
        ledger.connection.execute(users.delete().filter_by(name=account.name))
        ledger.append("user.removed", staff(account.name))


def set_password(fleet: Fleet, name: str, password: str) -> None:
    """It ends their sessions and sign-in links."""
    if not SHORTEST_PASSWORD <= len(password) <= LONGEST_PASSWORD:
        raise InputError(f"a password has {SHORTEST_PASSWORD} to {LONGEST_PASSWORD:,} characters")
    hashed = _hashed(password)
    with fleet.transaction() as ledger:
        account = _required(ledger.connection, name)
        _store(ledger, account.model_copy(update={"password": hashed}), "user.password_set")
        delete = credentials.delete().filter_by(holder=account.name)
        ledger.connection.execute(delete.where(credentials.c.kind != "token"))


def by_password(fleet: Fleet, name: str, password: str) -> str | None:
    """It takes as long whether or not there is such a user."""
    with fleet.reading() as connection:
        account = _account(connection, name)
    stored = account.password if account and account.password else _decoy()
    try:
        with _hashing:
            Argon2id.verify_phc_encoded(password.encode(), stored)
    except InvalidKey:
        return None
    return account.name if account else None


def by_identity(fleet: Fleet, identity: str, addresses: Sequence[str]) -> str:
    """The first sign-in goes by a verified address, and binds the user to the provider's own id."""
    with fleet.transaction() as ledger:
        if known := ledger.connection.scalar(select(users.c.name).filter_by(identity=identity)):
            return str(known)
        accounts = (_account(ledger.connection, address) for address in addresses)
        account = next(filter(None, accounts), None)
        if account is None or account.identity:
            raise RefusedError(
                "no user has that account's verified e-mail address; ask an operator to add you"
            )
        _store(ledger, account.model_copy(update={"identity": identity}), "user.linked")
    return account.name


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Any session or token may have been revoked since, so all end."""
    tokens = ledger.connection.execute(credentials.delete().filter_by(kind="token")).rowcount
    ledger.connection.execute(users.delete())
    for account in fleet.journal.entries(_ACCOUNTS):
        ledger.connection.execute(users.insert(), account.model_dump(exclude={"format"}))
    return [f"API tokens: all {tokens} have ended"] if tokens else []


def _account(connection: Connection, name: str) -> _Account | None:
    if not name.isprintable():
        return None
    row = connection.execute(select(users).filter_by(name=name.strip().lower())).first()
    return _Account.model_validate(row._asdict()) if row else None


def _required(connection: Connection, name: str) -> _Account:
    if (account := _account(connection, name)) is None:
        raise InputError(f"no user is named {name!r}", see("user list"))
    return account


def _store(ledger: Ledger, account: _Account, entry_kind: str) -> None:
    row = account.model_dump(exclude={"format"})
    update = users.update().filter_by(name=account.name).values(row)
    if not ledger.connection.execute(update).rowcount:
        ledger.connection.execute(users.insert(), row)
    ledger.append(entry_kind, staff(account.name), roles=account.roles)
    ledger.journal.record(_ACCOUNTS, account.name, account)


def _keep_an_operator(fleet: Fleet, connection: Connection, leaving: User) -> None:
    """The server's own command line may remove the last one, since it can add another."""
    operators = [user.name for user in listed(connection) if Role.OPERATOR in user.roles]
    if fleet.actor and operators == [leaving.name]:
        raise RefusedError(f"{leaving.name} is the last operator; make someone else one first")


def _hashed(password: str) -> str:
    """RFC 9106's second recommended setting."""
    hasher = Argon2id(salt=os.urandom(16), length=32, iterations=3, lanes=4, memory_cost=2**16)
    with _hashing:
        return hasher.derive_phc_encoded(password.encode())


@cache
def _decoy() -> str:
    return _hashed(os.urandom(16).hex())
