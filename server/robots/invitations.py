"""The tokens with which robots enrol: how they are made and kept, and how they end."""

from datetime import datetime, timedelta
from typing import Any

from pydantic import Field
from sqlalchemy import ColumnElement, Connection, Row, case, select

from covey.compliance.ledger.log import Ledger
from covey.core.protocol import tls
from covey.core.protocol.token import Token
from covey.core.system.files import check
from covey.core.values import Name, Value
from covey.server.fleet import Fleet
from covey.server.robots.lifecycle import Lapse, State
from covey.server.robots.roster import Placement
from covey.server.storage.tables.robots import invitations

_KEPT = timedelta(days=30)  # after an unused one has expired, so that the operator can see it
_KINDS: dict[Lapse, str] = {
    "invitation withdrawn": "robot.invitation_withdrawn",
    "invitation expired": "robot.invitation_expired",
}


class _Request(Value):
    robot: Name
    hours: float = Field(gt=0, le=24 * 90)


def new_token(fleet: Fleet, robot: str, hours: float) -> Token:
    """Make a token that lasts `hours`. It is worth nothing until `keep` has stored it."""
    check(_Request, {"robot": robot, "hours": hours}, "the invitation")
    secret, life = tls.new_secret(), timedelta(hours=hours)
    key = tls.private_key(secret).public_key()
    return Token(
        address=fleet.settings.address,
        authority=fleet.authority.certificate,
        certificate=fleet.authority.for_client("invited", robot, key, fleet.clock.now(), life),
        secret=secret,
    )


def keep(ledger: Ledger, token: Token, placement: Placement) -> None:
    """Store a token's public half, in place of any earlier one for that robot."""
    row = {
        "robot": token.robot,
        "key": tls.public_pem(tls.private_key(token.secret).public_key()).decode(),
        "expires": tls.expiry(token.certificate),
        "placement": placement.model_dump(),
    }
    ledger.connection.execute(invitations.delete().filter_by(robot=row["robot"]))
    ledger.connection.execute(invitations.insert(), row)
    for subject in placement.subjects:
        ledger.append("robot.invited", subject, robot=row["robot"])


def state_column(now: datetime) -> ColumnElement[Any]:
    """The state of an unused invitation, for a query."""
    return case(
        (invitations.c.lapse.is_not(None), invitations.c.lapse),
        (invitations.c.expires <= now, "invitation expired"),
        else_="invited",
    )


def state_of(connection: Connection, now: datetime, robot: str) -> State:
    """Say how a robot's unused invitation stands. It is `unknown` if there is none."""
    query = select(state_column(now)).where(
        invitations.c.robot == robot, invitations.c.used_by.is_(None)
    )
    state: State | None = connection.scalar(query) if robot.isprintable() else None
    return state or "unknown"


def withdraw(ledger: Ledger, robot: str) -> None:
    """End the robot's token, whether or not it has been used."""
    connection = ledger.connection
    for row in connection.execute(select(invitations).filter_by(robot=robot, lapse=None)).all():
        if row.used_by is None:
            _end(ledger, row, "invitation withdrawn")
        else:
            connection.execute(invitations.delete().filter_by(robot=robot))


def expire(fleet: Fleet) -> None:
    """Enter in the ledger the invitations that have run out, and forget old ones."""
    now = fleet.clock.now()
    unused = invitations.c.used_by.is_(None)
    with fleet.transaction() as ledger:
        due = select(invitations).filter_by(lapse=None).where(unused, invitations.c.expires <= now)
        for row in ledger.connection.execute(due).all():
            _end(ledger, row, "invitation expired")
        old = invitations.c.expires < now - _KEPT
        ledger.connection.execute(invitations.delete().where(unused, old))


def _end(ledger: Ledger, row: Row[Any], lapse: Lapse) -> None:
    ledger.connection.execute(invitations.update().filter_by(robot=row.robot).values(lapse=lapse))
    for subject in row.placement["subjects"]:
        ledger.append(_KINDS[lapse], subject, robot=row.robot)
