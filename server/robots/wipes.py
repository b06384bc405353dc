"""The order to erase everything that a robot gets when it is handed over, revoked or retired.

It travels as an ordinary erasure order, so robots of every release carry it out and sign for it.
A robot has at most one wipe, because a newer one covers all that an older one did.
"""

import secrets
from collections.abc import Collection
from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import AwareDatetime
from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import records
from covey.core.errors import RefusedError
from covey.core.protocol.gateway import ErasureOrder, ErasureReceipt, Period
from covey.core.values import Value
from covey.server.storage.tables.robots import robots

Cause: TypeAlias = Literal["handover", "revoked", "retired"]


class Wipe(Value):
    """A robot's latest order to erase everything, and its signed answer."""

    id: str
    cause: Cause
    ordered: AwareDatetime
    confirmed: AwareDatetime | None = None
    holds: tuple[str, ...] = ()  # that were in force, if the robot spared something for them
    episodes: int | None = None  # that it erased; a robot with protocol 1 gives no count
    statement: str | None = None
    signature: bytes | None = None

    @property
    def in_words(self) -> str:
        if self.confirmed is None:
            return "not confirmed yet"
        rest = ", except what a legal hold keeps" if self.holds else ""
        return f"confirmed on {self.confirmed:%F}{rest}"


def latest(connection: Connection, robot: str) -> Wipe | None:
    stored = connection.scalar(select(robots.c.wipe).filter_by(name=robot))
    return Wipe.model_validate_json(stored) if stored else None


def order(connection: Connection, robot: str, cause: Cause, time: datetime) -> Wipe:
    """Order a wipe. A handover's `time` is the moment at which the robot's subjects changed."""
    wipe = Wipe(id=f"wipe-{secrets.token_hex(8)}", cause=cause, ordered=time)
    _save(connection, robot, wipe)
    return wipe


def awaited(
    connection: Connection, robot: str, done: Collection[str] = ()
) -> tuple[ErasureOrder, ...]:
    """Give the order that the robot has yet to carry out, if there is one.

    The first order has no end, so it depends on no clock, and takes what the robot recorded before
    it heard. When a hold ends the order is repeated, and then spares what the new subjects own.
    So does one whose receipt was lost, which `done`, the marks in the robot's directory, shows.
    """
    if (wipe := latest(connection, robot)) is None:
        return ()
    if wipe.confirmed and not (wipe.holds and {*wipe.holds} - {*_holds_on(connection, robot)}):
        return ()
    if ErasureOrder.mark(wipe.id, held=False) in done:
        return (ErasureOrder(id=wipe.id, periods=()),)  # it only has to sign again
    was_carried_out = wipe.confirmed or ErasureOrder.mark(wipe.id, held=True) in done
    if was_carried_out and wipe.cause == "handover":
        return (ErasureOrder(id=wipe.id, periods=(Period(until=wipe.ordered),)),)
    if ended := wipe.confirmed and end_of(connection, robot, wipe):
        return (ErasureOrder(id=wipe.id, periods=(), visits=(Period(until=ended),)),)
    return (ErasureOrder(id=wipe.id, periods=(Period(),)),)


def end_of(connection: Connection, robot: str, wipe: Wipe) -> datetime | None:
    """Give the time after which a repeated wipe spares data. A dismissed robot keeps nothing."""
    if connection.scalar(select(robots.c.dismissal).filter_by(name=robot)):
        return None
    return wipe.ordered if wipe.cause == "handover" else wipe.confirmed


def confirm(ledger: Ledger, robot: str, wipe: Wipe, receipt: ErasureReceipt) -> None:
    """Record a receipt whose signature has been verified. One that comes again changes nothing."""
    if not awaited(ledger.connection, robot):
        return
    holds = _holds_on(ledger.connection, robot) if receipt.held else ()
    if receipt.held and not holds:
        raise RefusedError("the hold has been released; erase again")
    answer = {
        "confirmed": ledger.clock.now(),
        "holds": holds,
        "episodes": receipt.episodes,
        "statement": receipt.statement,
        "signature": receipt.signature,
    }
    _save(ledger.connection, robot, wipe.model_copy(update=answer))
    ledger.append("robot.wiped", wipe=wipe.id, held=receipt.held)


def _holds_on(connection: Connection, robot: str) -> tuple[str, ...]:
    holds = records.listed_holds(connection)
    return tuple(hold.id for hold in holds if any(span.robot == robot for span in hold.spans))


def _save(connection: Connection, robot: str, wipe: Wipe) -> None:
    connection.execute(robots.update().filter_by(name=robot).values(wipe=wipe.model_dump_json()))
