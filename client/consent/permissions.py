"""Consent on the robot: what the server grants, less what was withdrawn here or has run out.

The robot keeps its withdrawals in order, and the orders name the last that the server has. Only
orders that know of a withdrawal can grant its purposes again, so stale orders lift nothing.
"""

import secrets
import threading
from collections.abc import Collection
from contextlib import closing, suppress
from datetime import datetime

from covey.client.directory import RobotDirectory, RobotState
from covey.client.door import Door
from covey.client.repair import Mender
from covey.client.uplink.outbox import Outbox
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Gateway, Orders
from covey.core.protocol.grants import Gap, Withdrawal
from covey.core.protocol.identity import sign
from covey.core.system.clock import Clock, SystemClock


def following(state: RobotState, orders: Orders, now: datetime, *, anew: bool) -> dict[str, object]:
    """The changes that orders make to the state. `anew` is for a robot that has changed hands."""
    ids = [withdrawal.id for withdrawal in state.withdrawals]
    heard = ids.index(orders.withdrawal_heard) + 1 if orders.withdrawal_heard in ids else 0
    barred = {purpose for withdrawal in state.withdrawals[heard:] for purpose in withdrawal.ended}
    standing, earlier = kept(orders) - barred, {} if anew else state.granted
    broken = missed(state, orders)
    ends = {grant.purpose: grant.until for grant in orders.grants}
    return {
        "consent": orders.consent - barred,
        "granted": {
            grant: now if grant in broken else earlier.get(grant, now) for grant in standing
        },
        "ends": {grant: end for grant in standing if (end := ends.get(grant))},
        "gaps": orders.gaps,
        "restricted": orders.restricted,
        "heard": heard,
    }


def missed(state: RobotState, orders: Orders) -> frozenset[Purpose]:
    """The purposes that it went on with, in a gap that it had not heard of. All need `record`."""

    def is_known(gap: Gap) -> bool:
        """One that it knew may have grown, if a restore lost the grant that ended it."""
        return any((gap.purpose, gap.since, until) in known for until in (None, gap.until))

    known = {(gap.purpose, gap.since, gap.until) for gap in state.gaps}
    new = {gap.purpose for gap in orders.gaps if not is_known(gap)}
    found = frozenset(grant for grant in state.granted if grant in new)
    return frozenset(Purpose) if Purpose.RECORD in found else found


def kept(orders: Orders) -> frozenset[Purpose]:
    """What the robot may go on holding. A restriction takes nothing from it."""
    named = {grant.purpose for grant in orders.grants}
    return orders.consent | {purpose for purpose in Purpose if purpose in named}


def withdraw(directory: RobotDirectory, clock: Clock, purposes: Collection[Purpose]) -> None:
    """It needs neither the server, nor the service, nor room on the disk."""
    now, outbox = clock.now(), Outbox(directory, Door(directory, clock), clock)
    Mender(directory).mend()
    granted: dict[Purpose, datetime] = {}
    with suppress(InputError):  # a full disk may have kept it from being mended
        granted = directory.state.granted
    withdrawal = Withdrawal(
        id=secrets.token_hex(16),
        purposes=tuple(sorted(set(purposes))),
        time=now if all(now >= since for since in granted.values()) else None,
    )
    try:
        outbox.keep_only(granted.keys() - withdrawal.ended)  # first, as the disk may be full
        directory.add_withdrawal(withdrawal)
    except OSError as error:
        raise InputError(
            f"{directory.path}: nothing can be changed there ({error.strerror}), so consent "
            "stands; run this as the folder's owner, or `covey consent withdraw` on the server"
        ) from None
    lapse(directory, outbox)  # the service may have added an item meanwhile


def lapse(directory: RobotDirectory, outbox: Outbox) -> None:
    """Make final what has run out, so that setting the clock back does not revive it."""
    with suppress(OSError):
        directory.change_state(lambda state: {})
    outbox.keep_only(directory.state.granted)


def deliver(directory: RobotDirectory, patience_s: float = 5.0) -> bool:
    """Try once to tell the server, in case the service is not running."""
    from covey.client.uplink.remote import GatewayClient  # it loads gRPC

    done = threading.Event()

    def attempt() -> None:
        with (
            suppress(OSError, InputError, RefusedError),
            closing(GatewayClient.of(directory)) as remote,
        ):
            report(directory, Door(directory, SystemClock()), remote)
            done.set()

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    thread.join(patience_s)
    return done.is_set()


def report(directory: RobotDirectory, door: Door, gateway: Gateway) -> None:
    """Send what the server has not confirmed. It is signed now, for the keys may have changed."""
    for withdrawal in directory.state.unheard:
        signature = sign(
            directory.signing_key, "withdrawal", withdrawal.statement(directory.settings.name)
        )
        door.send_withdrawal(gateway, withdrawal.model_copy(update={"signature": signature}))
