"""Find subjects: owners, teleoperators, those with a robot on its way, and whoever has asked."""

from sqlalchemy import Connection, select, union

from covey.compliance.consent import decisions
from covey.compliance.requests import spellings
from covey.compliance.tables.consent import consents
from covey.compliance.tables.erasure import requests, shifts
from covey.compliance.tables.ties import ties
from covey.core.protocol.consent import Purpose
from covey.core.text.names import folded
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.storage.tables.robots import invitations


class Listed(Value):
    name: str
    purposes: tuple[Purpose, ...]  # that they agree to, restricted or not
    restricted: bool
    robots: tuple[str, ...]  # that are theirs now


def listed(fleet: Fleet, search: str, offset: int, limit: int) -> tuple[list[Listed], int]:
    """Those whose name has `search` in it, or who have had a robot of that name."""
    now = fleet.clock.now()
    with fleet.reading() as connection:
        names = _names(connection, search)
        shown = names[offset : offset + limit]
        histories = decisions.histories(connection, consents.c.subject.in_(shown))
        current = select(ties.c.name, ties.c.robot).filter_by(kind="subject", until=None)
        robots = connection.execute(current.where(ties.c.name.in_(shown))).all()
    return [
        Listed(
            name=name,
            purposes=tuple(histories[name].grants(now)),
            restricted=bool(histories[name].restrictions()),
            robots=tuple(sorted(robot for owner, robot in robots if owner == name)),
        )
        for name in shown
    ], len(names)


def sites(fleet: Fleet) -> list[str]:
    """Where a visitor may have met a robot."""
    with fleet.reading() as connection:
        names = connection.scalars(select(ties.c.name).filter_by(kind="site").distinct()).all()
    return sorted(names, key=_order)


def _names(connection: Connection, search: str) -> list[str]:
    """They are matched here, since SQLite knows the letter case of ASCII alone."""
    tied = select(ties.c.name).filter_by(kind="subject")
    others = (select(table.c.subject).distinct() for table in (consents, shifts, requests))
    names = set(connection.scalars(union(tied, *others)).all())
    for placement in connection.scalars(select(invitations.c.placement).filter_by(used_by=None)):
        names.update(placement["subjects"] if placement else ())
    matches = {name for name in names if folded(search) in folded(name)}
    matches -= spellings.merges(connection).keys()
    robot = roster.spelling(connection, search)
    return sorted(matches.union(connection.scalars(tied.filter_by(robot=robot))), key=_order)


def _order(name: str) -> tuple[str, str]:
    return name.casefold(), name
