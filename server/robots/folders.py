"""Notice a robot's directory that was damaged, copied or put back from a copy. The rules:

- A directory that lacks an erasure which its robot has finished is given it again.
- The count of a robot's charges never falls. A robot whose own count is lower retires its episodes;
  one whose count is higher, as after a restore of the server, only raises the server's.
- Each start of a robot's service names the start that it follows. One that does not follow the
  latest displaces it. If a displaced start is heard of again, two machines have the robot's key,
  and neither trains or sends until the robot has new keys.

`client.continuity` is the robot's half.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime, timedelta

from sqlalchemy import Connection, bindparam, select

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import scope, subject_requests
from covey.core.errors import InputError, RefusedError, StorageError, see
from covey.core.protocol.gateway import (
    BUDGET_LOST,
    COPIED_ADVICE,
    LEDGER_CONFLICT,
    PUT_BACK,
    ChargeCount,
    DirectoryReport,
    ErasureOrder,
    Period,
)
from covey.core.system.checkup import Caution
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.robots import roster, wipes
from covey.server.storage.tables.robots import folders
from covey.server.storage.tables.robots import robots as robots_table

_COPIED = "copied"
_DISPLACED_KEPT, _FAULTS_KEPT, _SHOWN_FOR = 16, 32, timedelta(days=7)
_FIND = (
    select(robots_table.c.tls_key.label("enrolled_key"), folders)
    .outerjoin_from(robots_table, folders, folders.c.robot == robots_table.c.name)
    .where(robots_table.c.name == bindparam("name"))
)
_ALERTS = {
    _COPIED: ("robots.copied", f"has a key that two machines use; {COPIED_ADVICE}"),
    PUT_BACK: (
        "robots.put_back",
        "was behind, as a directory is that was put back from a copy. It has carried out the "
        "erasures that it lacked, and retired its episodes if it had lost charges",
    ),
    BUDGET_LOST: (
        "robots.damaged",
        "has lost its budget file, and does not train; run `covey robot new-budget` on it",
    ),
    LEDGER_CONFLICT: (
        "robots.ledger_conflict",
        "has proof that the ledger was rewritten, and neither trains nor sends; "
        "`covey robot status` on it says what to do",
    ),
}


@dataclass(frozen=True)
class DirectoryState:
    """What the server knows of one robot's directory."""

    tls_key: str  # that the starts were made with
    charges: int = 0
    start: str | None = None
    displaced: list[str] = field(default_factory=list)
    copied: bool = False
    faults: dict[str, str] = field(default_factory=dict)  # each with the last day that it was seen


def judge(known: DirectoryState, report: DirectoryReport, today: date) -> DirectoryState:
    """What the server knows after a robot's report."""
    starts, displaced, faults = {report.start, report.follows}, known.displaced, [*report.faults]
    is_copied = known.copied or not starts.isdisjoint(displaced)
    if report.follows and known.start and known.start not in starts and not is_copied:
        displaced = [*displaced, known.start][-_DISPLACED_KEPT:]
    if is_copied:
        faults.append(_COPIED)
    last_days = {name: day for name, day in known.faults.items() if name not in faults}
    last_days |= dict.fromkeys(faults, str(today))
    return replace(
        known,
        charges=max(known.charges, report.charges or 0),
        start=known.start if is_copied else report.start,
        displaced=displaced,
        copied=is_copied,
        faults=dict(list(last_days.items())[-_FAULTS_KEPT:]),
    )


def record_report(
    fleet: Fleet, robot: str, report: DirectoryReport | None
) -> tuple[DirectoryState, str | None]:
    """Take a check-in's report. Gives what is known now, and the report's start once it is kept."""
    with fleet.reading() as connection:
        known = find(connection, robot)
        dismissal = connection.scalar(select(robots_table.c.dismissal).filter_by(name=robot))
    if report is None or dismissal:
        return known, None
    today = fleet.clock.now().date()
    if judge(known, report, today) == known:
        return known, report.start
    with suppress(StorageError):  # orders reach the robot even when the disk is full
        with fleet.transaction() as ledger:
            latest = find(ledger.connection, robot)
            if latest.start != known.start:  # a later start got in while this one waited
                return latest, None
            after = judge(latest, report, today)
            _save(fleet, ledger, robot, latest, after)
        return after, report.start
    return known, None


def count_charges(fleet: Fleet, robot: str, charges: ChargeCount) -> ChargeCount:
    """Keep a robot's count before its answer leaves, and give the highest count so far."""
    with fleet.reading() as connection:
        known = find(connection, robot)
        lacks = missing_erasures(connection, robot, charges.erasures, fleet.clock.now())
    require_not_copied(known)
    if lacks or known.start not in (None, charges.start):
        raise RefusedError("this directory is out of date, and must check in first")
    if charges.count > known.charges:
        with fleet.database.writing() as connection:
            known = find(connection, robot)
            _write(connection, robot, replace(known, charges=max(known.charges, charges.count)))
    return ChargeCount(count=max(known.charges, charges.count))


def require_not_copied(known: DirectoryState) -> None:
    if known.copied:
        raise RefusedError(f"two machines use this robot's key; {COPIED_ADVICE}")


def missing_erasures(
    connection: Connection, robot: str, done: Collection[str], now: datetime
) -> tuple[ErasureOrder, ...]:
    """The erasures that the robot has acknowledged, less those whose marks are in `done`."""
    orders = []
    for request in subject_requests.listed(connection, robot=robot):
        answer = request.robots.get(robot)
        if answer is None or answer.state not in ("erased", "held"):
            continue
        signed_for = (answer.statement or request.id).split()[0]  # a dismissed robot's is its wipe
        if all(
            _lacks(done, name, held=answer.state == "held") for name in (request.id, signed_for)
        ):
            order = scope.erasure_order(connection, request, robot)
            orders.append(order.model_copy(update={"ended": request.completed or now}))
    return (*missing_wipe(connection, robot, done), *orders)


def missing_wipe(
    connection: Connection, robot: str, done: Collection[str]
) -> tuple[ErasureOrder, ...]:
    """The robot's confirmed wipe, unless its mark is in `done`."""
    wipe = wipes.latest(connection, robot)
    if wipe is None or not _lacks(done, wipe.id, held=bool(wipe.holds)):
        return ()
    if wipes.awaited(connection, robot):
        return ()
    ended = wipes.end_of(connection, robot, wipe)
    return (ErasureOrder(id=wipe.id, periods=(Period(),), ended=ended),)


def find(connection: Connection, robot: str) -> DirectoryState:
    """New keys end a conflict between copies. The count of charges outlasts them."""
    if (row := connection.execute(_FIND, {"name": robot}).first()) is None:
        raise InputError(f"no robot is named {robot!r}", see("fleet list", "check the spelling"))
    if row.tls_key != row.enrolled_key:
        return DirectoryState(row.enrolled_key, row.charges or 0)
    return DirectoryState(
        row.tls_key, row.charges, row.start, row.displaced, row.copied, row.faults
    )


def forget_starts(fleet: Fleet, ledger: Ledger) -> list[str]:
    """The starts in a backup are out of date, and would make healthy robots look like copies."""
    ledger.connection.execute(folders.update().values(start=None, displaced=[]))
    return []


def examine(fleet: Fleet) -> str:
    """Name the robots whose directories need attention, for `covey doctor`."""
    oldest = str(fleet.clock.now().date() - _SHOWN_FOR)
    current = (folders.c.robot == robots_table.c.name) & (
        folders.c.tls_key == robots_table.c.tls_key
    )
    with fleet.reading() as connection:
        rows = connection.execute(select(folders).where(current).order_by(folders.c.robot)).all()
    problems = [
        f"{row.robot} {_alert(fault)[1]} (seen on {day})"
        for row in rows
        for fault, day in row.faults.items()
        if day >= oldest or fault == _COPIED
    ]
    if problems:
        more = [f"{len(problems) - 20} more"] if len(problems) > 20 else []
        raise Caution(". ".join(problems[:20] + more))
    return "none has reported damage or a copy in the last week"


def _lacks(done: Collection[str], erasure: str, *, held: bool) -> bool:
    return not any(ErasureOrder.mark(erasure, held=spared) in done for spared in (False, held))


def _save(
    fleet: Fleet, ledger: Ledger, robot: str, before: DirectoryState, after: DirectoryState
) -> None:
    _write(ledger.connection, robot, after)
    if after.copied and not before.copied:
        roster.note(ledger, "robot.copied", robot)
    for fault, day in after.faults.items() - before.faults.items():
        kind, text = _alert(fault)
        once = f"{fault} {day}" if fault in _ALERTS else day  # however many robots and files
        message = f"A robot {text}. `covey doctor` names the robots."
        notifications.queue(fleet, ledger.connection, kind, message, once=once)


def _write(connection: Connection, robot: str, folder: DirectoryState) -> None:
    connection.execute(folders.delete().filter_by(robot=robot))
    connection.execute(folders.insert(), asdict(folder) | {"robot": robot})


def _alert(fault: str) -> tuple[str, str]:
    damaged = "robots.damaged", f"found its {fault} damaged or missing; check its disk"
    return _ALERTS.get(fault, damaged)
