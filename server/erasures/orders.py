"""The robots' part in an erasure: their orders, and their signed answers."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import records, scope, subject_requests
from covey.compliance.requests.subject_requests import Request, RobotProgress
from covey.core.errors import InputError, RefusedError, see
from covey.core.protocol.gateway import ErasureOrder, ErasureReceipt
from covey.core.protocol.identity import verify
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots import journal, roster, wipes
from covey.server.storage.tables.clips import clips
from covey.server.storage.tables.robots import robots


def awaited(
    connection: Connection, robot: str, done: Collection[str] = ()
) -> tuple[ErasureOrder, ...]:
    """A robot that was closed as lost still gets its order, if it comes back."""
    return wipes.awaited(connection, robot, done) + tuple(
        _order(connection, request, robot)
        for request in subject_requests.listed(connection, robot=robot)
        if _waits_for(request, robot)
    )


def acknowledge(fleet: Fleet, ledger: Ledger, robot: str, receipt: ErasureReceipt) -> None:
    connection = ledger.connection
    key = assignments.certificate_of(connection, robot).identity.signing_key
    verify(key, receipt.signature, "erasure", receipt.statement.encode())
    dismissal = roster.find(connection, robot).dismissal
    if (wipe := wipes.latest(connection, robot)) and wipe.id == receipt.erasure:
        wipes.confirm(ledger, robot, wipe, receipt)
        journal.record(ledger, robot)
        if dismissal:
            _answer_for_dismissed(fleet, ledger, robot)
        return
    if dismissal:
        raise RefusedError(f"the fleet has {dismissal} this robot")
    by_id = {request.id: request for request in subject_requests.listed(connection, robot=robot)}
    request = by_id.get(receipt.erasure)
    if request is None or robot not in request.robots:
        raise RefusedError(f"erasure {receipt.erasure} does not wait for {robot}")
    if not _waits_for(request, robot):  # a copy of the robot's directory has caught up
        return
    if receipt.held and robot not in scope.held(connection).periods:
        raise RefusedError("the hold has been released; erase again")
    before = request.robots[robot]
    named = set(_order(connection, request, robot).clips)
    if before.state != "lost":  # or all the clips of its days go, as was decided then
        named &= {*before.clips, *receipt.clips}
    answer = RobotProgress(
        state="held" if receipt.held else "erased",
        day=ledger.clock.now().date(),
        statement=receipt.statement,
        signature=receipt.signature,
        clips=tuple(sorted(named)),
        episodes=receipt.episodes,
    )
    ledger.append("erasure.robot_erased", request=request.id, held=receipt.held)
    _answered(fleet, ledger, request, robot, answer)


def close_as_lost(fleet: Fleet, name: str, robot: str, reason: str) -> Request:
    """Stop waiting for it. It cannot say which clips show a visit, so all of those days' go."""
    if not reason.strip() or len(reason) > 2000 or not reason.isprintable():
        raise InputError("say why the robot is lost, in one line of up to 2,000 characters")
    with fleet.transaction() as ledger:
        request = subject_requests.find(ledger.connection, name)
        if robot not in request.robots or request.robots[robot].state != "pending":
            raise InputError(f"request {name} does not wait for {robot!r}", see("erasure show"))
        ledger.append("erasure.robot_lost", request=name)
        answer = RobotProgress(state="lost", day=ledger.clock.now().date(), reason=reason)
        return _answered(fleet, ledger, request, robot, answer)


def stop_waiting_for_dismissed(fleet: Fleet) -> None:
    """Let no erasure wait for a revoked or retired robot. With nothing to do it only reads."""
    with fleet.reading() as connection:
        pending = {
            robot
            for request in subject_requests.listed(connection, active=True)
            for robot, answer in request.robots.items()
            if answer.state == "pending"
        }
        dismissed = select(robots.c.name).where(robots.c.dismissal.is_not(None))
        awaited_robots = pending.intersection(connection.scalars(dismissed)) if pending else set()
    for robot in sorted(awaited_robots):
        with fleet.transaction() as ledger:
            if roster.find(ledger.connection, robot).dismissal:
                _answer_for_dismissed(fleet, ledger, robot)


def _answer_for_dismissed(fleet: Fleet, ledger: Ledger, robot: str) -> None:
    """Its wipe answers every erasure. It names no clips, so all those of a visit's days go."""
    connection, today = ledger.connection, ledger.clock.now().date()
    if (wipe := wipes.latest(connection, robot)) is None:
        return
    ended = f"It was {wipe.cause} on {wipe.ordered:%F}"
    if wipe.confirmed and not wipes.awaited(connection, robot):
        doubt = ", so whoever has it could have signed without erasing"
        answer = RobotProgress(
            state="held" if wipe.holds else "erased",
            day=wipe.confirmed.date(),
            reason=ended + (doubt if wipe.cause == "revoked" else ", and wiped as a whole"),
            **wipe.model_dump(include={"statement", "signature", "episodes"}),
        )
    else:
        reason = f"{ended}, and has not confirmed the order to erase everything"
        answer = RobotProgress(state="lost", day=today, reason=reason)
    for request in subject_requests.listed(connection, robot=robot):
        before = request.robots[robot].state if robot in request.robots else None
        if before == "pending" or (before, answer.state) == ("lost", "erased"):
            if answer.state == "lost":
                ledger.append("erasure.robot_lost", request=request.id)
                named: tuple[str, ...] = ()
            else:
                ledger.append("erasure.robot_erased", request=request.id, held=bool(wipe.holds))
                named = _order(connection, request, robot).clips
            _answered(fleet, ledger, request, robot, answer.model_copy(update={"clips": named}))


def _answered(
    fleet: Fleet, ledger: Ledger, request: Request, robot: str, answer: RobotProgress
) -> Request:
    if request.completed:
        answer = answer.model_copy(update={"clips": ()})
    request = records.save(ledger, request.with_progress({robot: answer}))
    fleet.restrict_clips(ledger.connection, [robot])
    return request


def _waits_for(request: Request, robot: str) -> bool:
    return robot in request.robots and request.robots[robot].state in ("pending", "lost")


def _order(connection: Connection, request: Request, robot: str) -> ErasureOrder:
    """With the clips of the visits' days, of which the robot names those that show a visit."""
    order = scope.erasure_order(connection, request, robot)
    rows = connection.execute(select(clips.c.sha256, clips.c.covers).filter_by(robot=robot)).all()
    names = [name for name, day in rows if any(visit.touches(day) for visit in order.visits)]
    return order.model_copy(update={"clips": tuple(sorted(names))})
