"""Which robots the fleet has, where they work, and whose data they hold, now and in the past."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from pydantic import Field
from sqlalchemy import Connection, func, select, union

from covey.compliance.consent import decisions
from covey.compliance.consent.uses import subjects_on
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import spellings
from covey.compliance.tables import sealed
from covey.compliance.tables.ties import ties
from covey.core.errors import InputError, see
from covey.core.protocol.consent import Purpose
from covey.core.text import names
from covey.core.values import Label, Value
from covey.server.fleet import Fleet
from covey.server.robots.lifecycle import Dismissal, State
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.storage.tables.robots import invitations
from covey.server.storage.tables.robots import robots as robots_table

MANY = 300  # robots, beyond which it is quicker to read the whole fleet than each


class Placement(Value):
    site: Label
    hardware: Label
    subjects: tuple[Label, ...] = Field(min_length=1, max_length=100)


@dataclass(frozen=True, kw_only=True)
class Enrolled:
    name: str
    site: str
    hardware: str
    subjects: tuple[str, ...]
    subjects_since: datetime | None  # when they last changed
    tls_key: str
    expires: datetime
    isolated: bool  # which a dismissed robot is too
    version: int | None
    protocol: int | None  # none until it has checked in
    dismissal: Dismissal | None = None

    @property
    def state(self) -> State:
        return self.dismissal or ("isolated" if self.isolated else "enrolled")

    def is_in(self, selection: Selection) -> bool:
        return selection.includes(self.site, self.hardware)

    def speaks(self, protocol: int) -> bool:
        """Whether its software is that new. One that never checked in is not presumed old."""
        return self.protocol is None or self.protocol >= protocol


def enrolled(connection: Connection, name: str | None = None) -> list[Enrolled]:
    fields = robots_table.c[
        "name", "tls_key", "expires", "isolated", "version", "protocol", "dismissal"
    ]
    robots = select(*fields).order_by(robots_table.c.name)
    all_ties = select(*ties.c["robot", "kind", "name", "since", "until"]).order_by(ties.c.id)
    if name is not None:
        robots, all_ties = robots.filter_by(name=name), all_ties.filter_by(robot=name)
    by_robot = defaultdict(list)
    for tie in connection.execute(all_ties).all():
        by_robot[tie[0]].append(tie)
    return [_joined(row, by_robot[row[0]]) for row in connection.execute(robots).all()]


def among(connection: Connection, names: Collection[str]) -> list[Enrolled]:
    if len(names) > MANY:
        return [robot for robot in enrolled(connection) if robot.name in names]
    return [robot for name in sorted(names) for robot in enrolled(connection, name)]


def find(connection: Connection, name: str) -> Enrolled:
    if not name.isprintable() or not (robots := enrolled(connection, name)):
        raise InputError(f"no robot is named {name!r}", see("fleet list", "check the spelling"))
    return robots[0]


def spelling(connection: Connection, name: str) -> str:
    """The fleet's spelling of a robot's name, enrolled or invited, or the name itself if it is new.

    Raises `InputError` if it could be any of several robots.
    """
    if not (wanted := names.folded(name)).isprintable():
        return name
    columns = robots_table.c.name, invitations.c.robot  # they are in ASCII, which SQL can fold
    query = union(*(select(column).where(func.lower(column) == wanted) for column in columns))
    known = sorted(connection.scalars(query))
    if len(known) > 1 and name not in known:
        raise InputError(f"{name!r} may be any of {known}; give the name as it is spelt there")
    return known[0] if len(known) == 1 else name


def spelt(connection: Connection, placement: Placement) -> Placement:
    """The placement, with the fleet's spelling of its site and of each subject."""
    sites = select(ties.c.name).where(sealed.alike(connection, ties.c.name, placement.site))
    known = names.alike(placement.site, connection.scalars(sites.filter_by(kind="site").distinct()))
    subjects = spellings.of_all(connection, placement.subjects)
    site = known[0] if known and placement.site not in known else placement.site
    return placement.model_copy(update={"site": site, "subjects": tuple(subjects)})


def consenting(
    connection: Connection, now: datetime, purpose: Purpose, selection: Selection = EVERYONE
) -> list[Enrolled]:
    """The robots that are not isolated, and whose subjects all consent."""
    selected = [robot for robot in enrolled(connection) if robot.is_in(selection)]
    return willing(connection, now, purpose, selected)


def willing(
    connection: Connection, now: datetime, purpose: Purpose, robots: Sequence[Enrolled]
) -> list[Enrolled]:
    """Those of them that are not isolated, and whose subjects all consent."""
    wanted = {subject for robot in robots for subject in robot.subjects}
    subjects = decisions.consenting(
        connection, now, purpose, wanted if len(wanted) <= MANY else None
    )
    return [robot for robot in robots if subjects.issuperset(robot.subjects) and not robot.isolated]


def place(ledger: Ledger, robot: str, placement: Placement) -> None:
    """End the ties that no longer hold, and begin the new ones."""
    connection, now = ledger.connection, ledger.clock.now()
    placement = spelt(connection, placement)
    wanted = [("site", placement.site), ("hardware", placement.hardware)]
    wanted += [("subject", subject) for subject in dict.fromkeys(placement.subjects)]
    current = connection.execute(select(ties).filter_by(robot=robot, until=None)).all()
    for tie in current:
        if (tie.kind, tie.name) in wanted:
            wanted.remove((tie.kind, tie.name))
        else:
            connection.execute(ties.update().filter_by(id=tie.id).values(until=now))
    for kind, name in wanted:
        row = {"robot": robot, "kind": kind, "name": name, "since": now if current else None}
        connection.execute(ties.insert(), row)


def note(ledger: Ledger, kind: str, robot: str, day: date | None = None, **facts: object) -> None:
    """One ledger entry for each of the robot's subjects, so that each can be erased alone."""
    for subject in subjects_on(ledger.connection, robot, day or ledger.clock.now().date()):
        ledger.append(kind, subject, robot=robot, **facts)


def _joined(robot: Sequence[Any], robot_ties: Sequence[Sequence[Any]]) -> Enrolled:
    """Rows are unpacked, which is several times as quick as reading their fields by name."""
    current, subjects, changes = {}, [], list[datetime]()
    for _, kind, name, since, until in robot_ties:
        if until is None:
            current[kind] = name
        if kind == "subject":
            if until is None:
                subjects.append(name)
            changes += filter(None, (since, until))
    name, tls_key, expires, isolated, version, protocol, dismissal = robot
    return Enrolled(
        name=name,
        site=current["site"],
        hardware=current["hardware"],
        subjects=tuple(dict.fromkeys(subjects)),
        subjects_since=max(changes, default=None),
        tls_key=tls_key,
        expires=expires,
        isolated=isolated,
        version=version,
        protocol=protocol,
        dismissal=dismissal,
    )


def check_selection(fleet: Fleet, selection: Selection) -> None:
    """A misspelt name must not pass for a part of the fleet with no robots."""
    with fleet.reading() as connection:
        sites = {robot.site for robot in enrolled(connection)}
    _check_names("site", [site for site in selection.sites if not names.among(site, sites)], sites)
    _check_names("hardware model", selection.hardware, set(fleet.settings.hardware))


def _check_names(kind: str, given: Sequence[str], known: set[str]) -> None:
    if unknown := sorted(set(given) - known):
        raise InputError(
            f"the fleet has no {kind} {unknown[0]!r}; it has: {', '.join(sorted(known)) or 'none'}"
        )
