"""Each place on the server where a subject's data may lie: how to find it there, and erase it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any, NamedTuple, Self

from sqlalchemy import ColumnElement, Connection, Row, Table, func, select

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import records, scope, spellings
from covey.compliance.requests.scope import RequestScope
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.compliance.tables.erasure import shifts
from covey.compliance.tables.ledger import entries
from covey.core.system.files import remove
from covey.server.clips import encrypted_objects, inventory, uploads
from covey.server.clips.encrypted_objects import ClipId
from covey.server.fleet import Fleet
from covey.server.public import catalogue as public
from covey.server.storage import erasure_rules
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.robots import check_ins, invitations


@dataclass(frozen=True, kw_only=True)
class ErasureTarget:
    """What a request takes, as things stand."""

    subject: str | None  # none for a visitor, who is known only by a time
    former: tuple[str, ...] = ()  # the spellings that were merged into the subject
    robots: tuple[str, ...]
    owned: RequestScope
    lost: RequestScope  # the visits that no robot will resolve
    named: frozenset[ClipId] = frozenset()
    held: RequestScope = field(default_factory=lambda: RequestScope(()))
    holds: tuple[str, ...] = ()  # that may cover some of it

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.subject, *self.former) if self.subject else ()

    @classmethod
    def whole(cls, subject: str, spans: Sequence[RecordingSpan]) -> Self:
        """All that may be theirs, held or not."""
        owned, passing = (
            RequestScope(s for s in spans if s.passing == flag) for flag in (False, True)
        )
        robots = tuple({span.robot for span in spans})
        return cls(subject=subject, robots=robots, owned=owned, lost=passing)

    @classmethod
    def of(cls, connection: Connection, request: Request) -> Self:
        spans, states = scope.present(connection, request), request.robots
        subject, theirs = None if request.site else request.subject, RequestScope(spans)
        waiting = {robot for robot, progress in states.items() if progress.state == "held"}
        episodes = public.of_subject(connection, subject)
        concerned = {subject}.union(*(episode.subjects for episode in episodes))
        return cls(
            subject=subject,
            former=tuple(spellings.former(connection, subject)) if subject else (),
            robots=tuple(states),
            owned=RequestScope(span for span in spans if not span.passing),
            lost=RequestScope(span for span in spans if states[span.robot].state == "lost"),
            named=frozenset(
                ClipId(at, name) for at, progress in states.items() for name in progress.clips
            ),
            held=scope.held(connection),
            holds=tuple(
                hold.id
                for hold in records.listed_holds(connection)
                if (subject and hold.subject in concerned)
                or any(
                    span.robot in waiting or theirs.shares_a_day(span)
                    for span in scope.present(connection, hold)
                )
            ),
        )


@dataclass
class SubjectData:
    going: list[Any] = field(default_factory=list)  # one for each row, object or file
    held: int = 0

    def add(self, item: object, *, held: bool, count: int = 1) -> None:
        self.held += count * held
        self.going += [item] * (count * (not held))


class ErasableStore(NamedTuple):
    name: str
    find: Callable[[Fleet, Connection, ErasureTarget], SubjectData]
    erase: Callable[[Fleet, Ledger, ErasureTarget, Sequence[Any]], None]


def every() -> Iterator[ErasableStore]:
    """What is made from clips comes before the clips, by which it is found."""
    for kind, name in erasure_rules.HOLDINGS.items():
        if kind not in ("clips", erasure_rules.PUBLIC):
            yield ErasableStore(name, partial(_find_made, kind), _erase_holdings)
    yield ErasableStore("clips", _find_clips, _erase_clips)
    yield ErasableStore(erasure_rules.HOLDINGS[erasure_rules.PUBLIC], _find_public, _erase_holdings)
    yield ErasableStore(
        "unfinished uploads", _find_uploads, lambda _f, _l, _t, files: remove(*files)
    )
    for table in erasure_rules.tables("subject", "day", "robot"):
        name = table.name.replace("_", " ")
        yield ErasableStore(name, partial(_find_rows, table), partial(_erase_rows, table))
    yield ErasableStore("days of check-ins", _find_check_ins, _erase_check_ins)
    yield ErasableStore("invitations", _find_invitations, _erase_invitations)
    yield ErasableStore("ledger bodies", _find_bodies, _erase_bodies)


def _their_clips(connection: Connection, target: ErasureTarget) -> dict[ClipId, bool]:
    """Each with whether a hold keeps it."""
    theirs, columns = {}, select(clips_table.c.sha256, clips_table.c.covers)
    for robot in target.robots:
        for name, day in connection.execute(columns.filter_by(robot=robot)):
            whole_day = target.owned.touches(robot, day) or target.lost.touches(robot, day)
            if whole_day or (robot, name) in target.named:
                theirs[ClipId(robot, name)] = target.held.touches(robot, day)
    return theirs


def _find_clips(_: Fleet, connection: Connection, target: ErasureTarget) -> SubjectData:
    found = SubjectData()
    for clip, held in _their_clips(connection, target).items():
        found.add(clip, held=held)
    return found


def _erase_clips(fleet: Fleet, ledger: Ledger, _: ErasureTarget, going: Sequence[ClipId]) -> None:
    inventory.drop(fleet, ledger.connection, going)


def _find_made(kind: str, _: Fleet, connection: Connection, target: ErasureTarget) -> SubjectData:
    """An object goes with any of its clips, and is held if a hold keeps all of theirs in it."""
    found, theirs = SubjectData(), _their_clips(connection, target)
    going = encrypted_objects.made_from(
        connection, (clip for clip, held in theirs.items() if not held)
    )
    kept = encrypted_objects.made_from(connection, (clip for clip, held in theirs.items() if held))
    for name in sorted(going | kept):
        if name.startswith(f"{kind}/"):
            found.add(name, held=name not in going)
    return found


def _find_public(_: Fleet, connection: Connection, target: ErasureTarget) -> SubjectData:
    found, on_hold = SubjectData(), public.subjects_on_hold(connection)
    for episode in public.of_subject(connection, target.subject):
        found.add(episode.holding, held=not on_hold.isdisjoint(episode.subjects))
    return found


def _erase_holdings(fleet: Fleet, ledger: Ledger, _: ErasureTarget, going: Sequence[str]) -> None:
    encrypted_objects.drop(fleet, ledger.connection, going)


def _find_uploads(fleet: Fleet, _: Connection, target: ErasureTarget) -> SubjectData:
    """A part has no date. If it is someone else's, the robot sends it again."""
    return SubjectData(
        [part for robot in target.robots for part in uploads.parts(fleet.path, robot)]
    )


def _find_rows(
    table: Table, _: Fleet, connection: Connection, target: ErasureTarget
) -> SubjectData:
    """Each row is named by the columns that its rule goes by."""
    rule, found = erasure_rules.rule_for(table), SubjectData()
    keys = {"subject": ["subject"], "day": ["robot", "day"], "robot": ["robot"]}[rule]
    columns = [table.c[key] for key in keys]
    theirs: ColumnElement[bool] = columns[0].in_(
        filter(None, [target.subject]) if rule == "subject" else target.owned.periods
    )
    for *key, count in connection.execute(
        select(*columns, func.count()).where(theirs).group_by(*columns)
    ):
        if rule != "day" or target.owned.touches(*key):
            held = target.held.touches(*key) if rule == "day" else bool(target.holds)
            found.add(tuple(zip(keys, key, strict=True)), held=held, count=count)
    return found


def _erase_rows(
    table: Table, fleet: Fleet, ledger: Ledger, target: ErasureTarget, going: Sequence[Any]
) -> None:
    if table is shifts:
        fleet.vault.forget(records.SHIFTS, target.subject or "")
    for key in set(going):
        ledger.connection.execute(table.delete().filter_by(**dict(key)))


def _find_check_ins(_: Fleet, connection: Connection, target: ErasureTarget) -> SubjectData:
    """The hours of their days. That the robot is online is no one's in particular."""
    found = SubjectData()
    for row in _check_ins(connection, target):
        for day in map(date.fromisoformat, row.ready_hours):
            if target.owned.touches(row.robot, day):
                found.add((row.robot, str(day)), held=target.held.touches(row.robot, day))
        told = row.hindrance or row.budget_tenths is not None
        if told and target.owned.touches(row.robot, row.time.date()):
            found.add((row.robot, "latest"), held=False)
    return found


def _erase_check_ins(_: Fleet, ledger: Ledger, target: ErasureTarget, going: Sequence[Any]) -> None:
    for row in _check_ins(ledger.connection, target):
        kept = {day: bits for day, bits in row.ready_hours.items() if (row.robot, day) not in going}
        its = check_ins.update().filter_by(robot=row.robot)
        ledger.connection.execute(
            its.values(ready_hours=kept, hindrance=None, budget_tenths=None, epsilon_left=None)
        )


def _check_ins(connection: Connection, target: ErasureTarget) -> Sequence[Row[Any]]:
    theirs = select(check_ins).where(check_ins.c.robot.in_(target.owned.periods))
    return connection.execute(theirs).all()


def _find_invitations(_: Fleet, connection: Connection, target: ErasureTarget) -> SubjectData:
    rows = connection.execute(select(invitations).filter_by(used_by=None))
    return SubjectData([row.robot for row in rows if target.subject in row.placement["subjects"]])


def _erase_invitations(
    fleet: Fleet, ledger: Ledger, _: ErasureTarget, going: Sequence[str]
) -> None:
    fleet.vault.destroy(*(key for robot in going for key in erasure_rules.day_keys(robot, [None])))
    ledger.connection.execute(invitations.delete().where(invitations.c.robot.in_(going)))


def _find_bodies(_: Fleet, connection: Connection, target: ErasureTarget) -> SubjectData:
    """Under a hold they all stay, since they say what happened to the held data."""
    theirs = select(entries.c.position).where(entries.c.subject.in_(target.spellings))
    positions = list(connection.scalars(theirs))
    return SubjectData(held=len(positions)) if target.holds else SubjectData(positions)


def _erase_bodies(_: Fleet, ledger: Ledger, target: ErasureTarget, _going: Sequence[int]) -> None:
    for spelling in target.spellings:
        ledger.erase(spelling)
