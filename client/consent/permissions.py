"""Consent on the robot: what the server grants, less what was withdrawn here or has run out.

The robot keeps its withdrawals in order, and the orders name the last that the server has. Only
orders that know of a withdrawal can grant its purposes again, so stale orders lift nothing.
"""

from contextlib import suppress
from datetime import datetime

from covey.client.directory import RobotDirectory, RobotState
from covey.client.door import Door
from covey.client.uplink.outbox import Outbox
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import WITHDRAW_CONSENT, Gateway, Orders
from covey.core.protocol.grants import Gap
from covey.core.protocol.identity import sign


def following(
    state: RobotState, orders: Orders, now: datetime, *, new_subjects: bool
) -> dict[str, object]:
    """The changes that orders make to the state. `new_subjects` is true after a handover."""
    ids = [withdrawal.id for withdrawal in state.withdrawals]
    heard = ids.index(orders.withdrawal_heard) + 1 if orders.withdrawal_heard in ids else 0
    barred = {purpose for withdrawal in state.withdrawals[heard:] for purpose in withdrawal.ended}
    standing, earlier = kept(orders) - barred, {} if new_subjects else state.granted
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
    """The purposes that the robot kept using in a gap unknown to it. All depend on `record`."""

    def is_known(gap: Gap) -> bool:
        """One that it knew may have grown, if a restore lost the grant that ended it."""
        return any((gap.purpose, gap.since, until) in known for until in (None, gap.until))

    known = {(gap.purpose, gap.since, gap.until) for gap in state.gaps}
    new = {gap.purpose for gap in orders.gaps if not is_known(gap)}
    lapsed = frozenset(grant for grant in state.granted if grant in new)
    return frozenset(Purpose) if Purpose.RECORD in lapsed else lapsed


def kept(orders: Orders) -> frozenset[Purpose]:
    """What the robot may go on holding. A restriction takes nothing from it."""
    named = {grant.purpose for grant in orders.grants}
    return orders.consent | {purpose for purpose in Purpose if purpose in named}


def lapse(directory: RobotDirectory, outbox: Outbox) -> None:
    """Make final what has run out, so that setting the clock back does not revive it."""
    with suppress(OSError):
        directory.change_state(lambda state: {})
    outbox.keep_only(directory.state.granted)


def report(directory: RobotDirectory, door: Door, gateway: Gateway) -> None:
    """Send what the server has not confirmed. It is signed now, for the keys may have changed."""
    for withdrawal in directory.state.unheard:
        signature = sign(
            directory.signing_key, "withdrawal", withdrawal.statement(directory.settings.name)
        )
        door.send(gateway, WITHDRAW_CONSENT, withdrawal.model_copy(update={"signature": signature}))
