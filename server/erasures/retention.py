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


class _Judge:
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
        told = row.hindrance or row.budget_tenths is not None
        if told and goes(row.time.date(), [Purpose.MONITORING]):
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
        judge = _Judge(fleet, connection)
        causes = [(row, judge.clip(row)) for row in connection.execute(_CLIPS).all()]
    due = [row for row, cause in causes if cause and cause != "transcript"]
    for start in range(0, len(due), _AT_A_TIME):
        _remove_clips(fleet, due[start : start + _AT_A_TIME])
    for row in (row for row, cause in causes if cause == "transcript"):
        try:
            quiet = inventory.without_speech(fleet, ClipId(row.robot, row.sha256))
        except ErasedError:
            quiet = None
        _remove_clips(fleet, [row], quiet)


def _remove_clips(fleet: Fleet, due: Sequence[Row[Any]], quiet: Clip | None = None) -> None:
    """`quiet` is the one clip without its speech, which takes its place if only that must go."""
    with ExitStack() as stack:
        new = quiet and stack.enter_context(inventory.staged(fleet, due[0].robot, quiet.to_bytes()))
        ledger = stack.enter_context(fleet.transaction())
        judge, going = _Judge(fleet, ledger.connection), []
        for listed in due:
            again = _CLIPS.filter_by(robot=listed.robot, sha256=listed.sha256)
            if not (
                (row := ledger.connection.execute(again).first()) and (cause := judge.clip(row))
            ):
                continue
            clip = ClipId(row.robot, row.sha256)
            if cause == "transcript" and fleet.vault.has_key(encrypted_objects.clip_name(clip)):
                if not (quiet and new):
                    continue  # it was due for another cause, and the next sweep sees to it
                inventory.store(fleet, ledger, row.robot, new, quiet.header)
            going.append(clip)
            roster.note(ledger, "clip.removed", row.robot, row.day, clip=row.sha256, cause=cause)
        inventory.drop(fleet, ledger.connection, going)


def _reports(fleet: Fleet, table: Table) -> None:
    query = select(table.c.robot, table.c.day).distinct()
    with fleet.reading() as connection:
        due = list(filter(_Judge(fleet, connection).report, connection.execute(query).all()))
    for start in range(0, len(due), _AT_A_TIME):
        with fleet.transaction() as ledger:
            going = list(filter(_Judge(fleet, ledger.connection).report, due[start:][:_AT_A_TIME]))
            for robot, day in going:
                fleet.vault.destroy(*erasure_rules.day_keys(robot, [day]))
                if table is health:
                    fleet.vault.destroy(erasure_rules.report_key(robot, day))
                ledger.connection.execute(table.delete().filter_by(robot=robot, day=day))
            ledger.append("reports.removed", table=table.name, days=len(going))


def _check_ins(fleet: Fleet) -> None:
    with fleet.reading() as connection:
        judge = _Judge(fleet, connection)
        due = [robot for robot, row in presence.latest(connection).items() if judge.check_in(row)]
    for start in range(0, len(due), _AT_A_TIME):
        with fleet.database.writing() as connection:
            judge, robots = _Judge(fleet, connection), due[start : start + _AT_A_TIME]
            rows = connection.execute(select(check_ins).where(check_ins.c.robot.in_(robots)))
            for row in rows.all():
                if changes := judge.check_in(row):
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
