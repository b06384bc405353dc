"""The state of each robot, enrolled or invited, a page at a time."""

from datetime import datetime
from typing import Any, Literal, TypeAlias, get_args

from sqlalchemy import Connection, Subquery, case, func, or_, select, union_all

from covey.compliance.consent import decisions
from covey.compliance.tables.ties import ties
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.text.names import folded
from covey.server.fleet import Fleet
from covey.server.robots import invitations, presence, roster, versions, wipes
from covey.server.robots.lifecycle import Lapse
from covey.server.robots.roster import Placement
from covey.server.robots.wipes import Wipe
from covey.server.storage.tables.robots import check_ins, robots
from covey.server.storage.tables.robots import invitations as invitations_table

State: TypeAlias = Literal[
    "invited",
    "offline",
    "online",
    "ready",
    "isolated",
    "expired",
    "revoked",
    "retired",
    "invitation withdrawn",
    "invitation expired",
]
_LAPSED = get_args(Lapse)


class Overview(Placement):
    name: str
    state: State
    expires: datetime  # its token or its certificate
    release: int | None = None  # that it is assigned
    seen: datetime | None = None
    monitored: bool = False  # the two below need that consent
    hindrance: str | None = None
    budget_left: float | None = None  # a share, in tenths
    protocol: int | None = None  # of its software, once it has checked in
    outdated: str | None = None  # what its software leaves it out of, and what to do
    wipe: Wipe | None = None  # its latest order to erase everything


def counts(fleet: Fleet) -> dict[State, int]:
    states = _states(fleet)
    with fleet.reading() as connection:
        rows = connection.execute(select(states.c.state, func.count()).group_by(states.c.state))
        return dict.fromkeys(get_args(State), 0) | {state: count for state, count in rows}  # noqa: C416


def listed(
    fleet: Fleet,
    search: str = "",
    state: State | None = None,
    offset: int = 0,
    limit: int | None = None,
) -> tuple[list[Overview], int]:
    """List a page of the enrolled and invited robots by name, and count all that match.

    `search` is part of a name, a site or a hardware model. Invitations that ended unused are listed
    only when their `state` is asked for.

        robots, total = listed(fleet, "depot", limit=50)
    """
    states = _states(fleet)
    query = select(states).where(
        states.c.state == state if state else states.c.state.not_in(_LAPSED)
    )
    with fleet.reading() as connection:
        if search:
            current = ties.c.kind.in_(("site", "hardware")), ties.c.until.is_(None)
            places = connection.scalars(select(ties.c.name).where(*current).distinct())
            matching = [place for place in places if folded(search) in folded(place)]
            placed = select(ties.c.robot).where(*current, ties.c.name.in_(matching))
            query = query.where(
                or_(states.c.name.icontains(search, autoescape=True), states.c.name.in_(placed))
            )
        total = connection.scalars(select(func.count()).select_from(query.subquery())).one()
        rows = connection.execute(query.order_by(states.c.name).offset(offset).limit(limit)).all()
        return [_described(fleet, connection, *row) for row in rows], total


def find(fleet: Fleet, name: str) -> Overview:
    with fleet.reading() as connection:
        name = roster.spelling(connection, name)
        query = select(_states(fleet)).filter_by(name=name)
        if not (row := name.isprintable() and connection.execute(query).first()):
            raise InputError(f"no robot is named {name!r}; see the list of robots")
        return _described(fleet, connection, *row)


def _states(fleet: Fleet) -> Subquery:
    now = fleet.clock.now()
    is_silent = or_(check_ins.c.time.is_(None), check_ins.c.time <= presence.online_since(fleet))
    state = case(
        (robots.c.dismissal.is_not(None), robots.c.dismissal),
        (robots.c.isolated, "isolated"),
        (robots.c.expires <= now, "expired"),
        (is_silent, "offline"),
        (check_ins.c.ready, "ready"),
        else_="online",
    )
    invited = select(invitations_table.c.robot, invitations.state_column(now)).where(
        invitations_table.c.used_by.is_(None),
        invitations_table.c.robot.not_in(select(robots.c.name)),
    )
    enrolled = select(robots.c.name, state.label("state")).outerjoin_from(robots, check_ins)
    return union_all(enrolled, invited).subquery()


def _described(fleet: Fleet, connection: Connection, name: str, state: Any) -> Overview:
    if state in ("invited", *_LAPSED):
        row = connection.execute(select(invitations_table).filter_by(robot=name)).one()
        return Overview(name=name, state=state, expires=row.expires, **row.placement)
    robot = roster.find(connection, name)
    last = connection.execute(select(check_ins).filter_by(robot=name)).first()
    granted = decisions.granted_by(connection, fleet.clock.now(), *robot.subjects)
    shown = last if Purpose.MONITORING in granted else None
    tenths = shown.budget_tenths if shown else None
    return Overview(
        **{field: getattr(robot, field) for field in ("name", "expires", *Placement.model_fields)},
        state=state,
        release=robot.version,
        seen=last.time if last else None,
        monitored=Purpose.MONITORING in granted,
        hindrance=shown.hindrance if shown else None,
        budget_left=None if tenths is None else tenths / 10,
        protocol=robot.protocol,
        outdated=versions.ADVICE if versions.is_outdated(robot) and not robot.dismissal else None,
        wipe=wipes.latest(connection, name),
    )
