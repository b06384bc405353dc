"""Remove what is too old, and what has lost its consent. Restricted and held data stays."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from datetime import date
from functools import partial
from typing import Any

from dateutil.relativedelta import relativedelta
from sqlalchemy import Connection, Row, Table, select

from covey.compliance.consent.uses import Uses
from covey.compliance.requests import records, scope
from covey.compliance.tables import erasure as tables
from covey.core.data.clip import Clip
from covey.core.protocol.consent import JOB_PURPOSES, Purpose
from covey.server.clips import encrypted_objects, inventory
from covey.server.clips.encrypted_objects import ClipId
from covey.server.erasures import clock_jumps
from covey.server.fleet import Fleet
from covey.server.public import datasets
from covey.server.robots import invitations, presence, roster
from covey.server.storage import erasure_rules
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.robots import check_ins
from covey.server.storage.tables.rollout import health
from covey.server.storage.vault import ErasedError

_AT_A_TIME = 100  # in one transaction, so that robots are not kept waiting
_CLIPS = select(*clips_table.c["robot", "sha256", "day", "spoken", "restricted"])


class _Rules:
    """Gives the cause for which an item must go, or None if it stays."""

    def __init__(self, fleet: Fleet, connection: Connection) -> None:
        now = clock_jumps.counted_time(connection, fleet.clock.now())
        self._today, self._kept = now.date(), fleet.settings.retention
        self._uses, self._held = Uses(connection, now), scope.held(connection)

    def clip(self, row: Row[Any]) -> str | None:
        if row.restricted:
            return None
        cause = self._cause(row.robot, row.day, Purpose.CLIPS, self._kept.clips_days)
        if not cause and row.spoken and self._uses.must_go(row.robot, row.day, Purpose.TRANSCRIPTS):
            return "transcript"
        return cause

    def report(self, row: Row[Any, Any]) -> str | None:
        return self._cause(row.robot, row.day, Purpose.MONITORING, self._kept.health_days)

    def check_in(self, row: Row[Any]) -> dict[str, object]:
        """The changes that remove what a robot's check-ins told of its subjects."""
        robot, changes = row.robot, dict[str, object]()

        def goes(day: date, purposes: Iterable[Purpose]) -> bool:
            days = presence.KEPT_DAYS - 1  # today is one of them
            return all(self._cause(robot, day, purpose, days) for purpose in purposes)

        hours = {
            day: bits
            for day, bits in row.ready_hours.items()
            if not goes(date.fromisoformat(day), JOB_PURPOSES)
        }
        if hours != row.ready_hours:
            changes["ready_hours"] = hours
        has_status = row.hindrance or row.budget_tenths is not None
        if has_status and goes(row.time.date(), [Purpose.MONITORING]):
            changes |= {"hindrance": None, "budget_tenths": None, "epsilon_left": None}
        return changes

    def _cause(self, robot: str, day: date, purpose: Purpose, days: int) -> str | None:
        if self._held.touches(robot, day) or self._uses.is_restricted(robot, day):
            return None
        if (self._today - day).days > days:
            return "age"
        return "consent" if self._uses.must_go(robot, day, purpose) else None


def parts() -> list[Callable[[Fleet], None]]:
    """The steps of retention. Each may fail without the others."""
    return [
        clock_jumps.notice,
        _clips,
        *(partial(_reports, table=table) for table in erasure_rules.tables("day")),
        _check_ins,
        datasets.remove_withdrawn,
        _records,
        invitations.expire,
    ]


def _clips(fleet: Fleet) -> None:
    with fleet.reading() as connection:
        rules = _Rules(fleet, connection)
        causes = [(row, rules.clip(row)) for row in connection.execute(_CLIPS).all()]
    due = [row for row, cause in causes if cause and cause != "transcript"]
    for start in range(0, len(due), _AT_A_TIME):
        _remove_clips(fleet, due[start : start + _AT_A_TIME])
    for row in (row for row, cause in causes if cause == "transcript"):
        try:
            muted = inventory.without_speech(fleet, ClipId(row.robot, row.sha256))
        except ErasedError:
            muted = None
        _remove_clips(fleet, [row], muted)


def _remove_clips(fleet: Fleet, due: Sequence[Row[Any]], muted: Clip | None = None) -> None:
    """`muted` takes the place of the one clip, if only its transcript must go."""
    with ExitStack() as stack:
        new = muted and stack.enter_context(inventory.staged(fleet, due[0].robot, muted.to_bytes()))
        ledger = stack.enter_context(fleet.transaction())
        rules, going = _Rules(fleet, ledger.connection), []
        for listed in due:
            query = _CLIPS.filter_by(robot=listed.robot, sha256=listed.sha256)
            row = ledger.connection.execute(query).first()
            if not (row and (cause := rules.clip(row))):
                continue
            clip = ClipId(row.robot, row.sha256)
            if cause == "transcript" and fleet.vault.has_key(encrypted_objects.clip_name(clip)):
                if not (muted and new):
                    continue  # it was due for another cause, and the next sweep sees to it
                inventory.store(fleet, ledger, row.robot, new, muted.header)
            going.append(clip)
            roster.note(ledger, "clip.removed", row.robot, row.day, clip=row.sha256, cause=cause)
        inventory.drop(fleet, ledger.connection, going)


def _reports(fleet: Fleet, table: Table) -> None:
    query = select(table.c.robot, table.c.day).distinct()
    with fleet.reading() as connection:
        due = list(filter(_Rules(fleet, connection).report, connection.execute(query).all()))
    for start in range(0, len(due), _AT_A_TIME):
        with fleet.transaction() as ledger:
            going = list(filter(_Rules(fleet, ledger.connection).report, due[start:][:_AT_A_TIME]))
            for robot, day in going:
                fleet.vault.destroy(*erasure_rules.day_keys(robot, [day]))
                if table is health:
                    fleet.vault.destroy(erasure_rules.report_key(robot, day))
                ledger.connection.execute(table.delete().filter_by(robot=robot, day=day))
            ledger.append("reports.removed", table=table.name, days=len(going))


def _check_ins(fleet: Fleet) -> None:
    with fleet.reading() as connection:
        rules = _Rules(fleet, connection)
        due = [robot for robot, row in presence.latest(connection).items() if rules.check_in(row)]
    for start in range(0, len(due), _AT_A_TIME):
        with fleet.database.writing() as connection:
            rules, robots = _Rules(fleet, connection), due[start : start + _AT_A_TIME]
            rows = connection.execute(select(check_ins).where(check_ins.c.robot.in_(robots)))
            for row in rows.all():
                if changes := rules.check_in(row):
                    connection.execute(check_ins.update().filter_by(robot=row.robot), changes)


def _records(fleet: Fleet) -> None:
    months = fleet.settings.retention.requests_months
    ends = (records.REQUESTS, tables.requests.c.closed), (records.HOLDS, tables.holds.c.released)
    with fleet.transaction() as ledger:
        today = clock_jumps.counted_time(ledger.connection, fleet.clock.now()).date()
        oldest = today - relativedelta(months=months)
        for kind, end in ends:
            gone = end.table.delete().where(end < oldest).returning(end.table.c.id)
            for name in ledger.connection.scalars(gone).all():
                fleet.journal.discard(kind, name)
                ledger.append("record.expired", record=name)
