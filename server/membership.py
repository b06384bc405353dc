"""Invite, enrol, move and isolate robots."""

from collections.abc import Sequence
from datetime import timedelta

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from pydantic import Field
from sqlalchemy import select

from covey.compliance.ledger import Ledger
from covey.core import tls
from covey.core.errors import InputError, RefusedError
from covey.core.files import check
from covey.core.gateway import Enrolment
from covey.core.identity import Identity, certify
from covey.core.token import Token
from covey.core.values import Name, Value
from covey.server import releases, repository, roster, roster_memory
from covey.server.authority import Peer
from covey.server.fleet import Fleet
from covey.server.roster import Enrolled, Placement
from covey.server.tables.robots import invitations, robots


class _Invitation(Value):
    robot: Name
    hours: float = Field(gt=0, le=24 * 90)


def invite(
    fleet: Fleet,
    robot: str,
    *,
    site: str | None = None,
    hardware: str | None = None,
    subjects: Sequence[str] = (),
    hours: float = 24.0,
    again: bool = False,
) -> Token:
    """It replaces any earlier token. `again` is for a robot whose certificate or keys are lost."""
    check(_Invitation, {"robot": robot, "hours": hours}, "the invitation")
    now, life = fleet.clock.now(), timedelta(hours=hours)
    key = tls.private_key(secret := tls.new_secret()).public_key()
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        known = roster.find(ledger.connection, robot) if again else None
        if not again and roster.enrolled(ledger.connection, robot):
            raise InputError(f"{robot} is already enrolled; add --again to give it new keys")
        placement = _placement(fleet, known, site, hardware, subjects)
        placement = roster.spelt(ledger.connection, placement)
        row = {
            "robot": robot,
            "key": tls.public_pem(key).decode(),
            "expires": now + life,
            "placement": placement.model_dump(),
        }
        ledger.connection.execute(invitations.delete().filter_by(robot=robot))
        ledger.connection.execute(invitations.insert(), row)
        for subject in placement.subjects:
            ledger.append("robot.invited", subject, robot=robot)
    return Token(
        address=fleet.settings.address,
        authority=fleet.authority.certificate,
        certificate=fleet.authority.for_client("invited", robot, key, now, life),
        secret=secret,
    )


def redeem(fleet: Fleet, peer: Peer, identity: Identity, tls_key: str) -> tuple[Enrolment, bytes]:
    """The robot that used a token may ask again, in case the answer was lost."""
    with fleet.transaction() as ledger:
        theirs = select(invitations).filter_by(robot=peer.name, key=peer.key)
        found = ledger.connection.execute(theirs).first()
        if peer.role != "invited" or found is None or identity.robot != peer.name:
            raise RefusedError("the token was replaced or withdrawn; ask for a new one")
        if found.used_by not in (None, tls_key):
            raise RefusedError("the token has been used; ask for a new one")
        if found.used_by is None:
            enrol(fleet, ledger, identity, tls_key, Placement.model_validate(found.placement))
            used = invitations.update().filter_by(robot=peer.name)
            ledger.connection.execute(used.values(used_by=tls_key, placement=None))
    return enrolment_of(fleet, peer.name), renew(fleet, peer.name)


def enrol(
    fleet: Fleet, ledger: Ledger, identity: Identity, tls_key: str, placement: Placement
) -> None:
    connection, name = ledger.connection, identity.robot
    if connection.scalar(select(robots.c.name).filter_by(tls_key=tls_key)) not in (None, name):
        raise RefusedError("another robot has that key; enrol in a new, empty folder")
    row = {
        "certificate": certify(identity, fleet.key("enrolment")).model_dump_json(),
        "tls_key": tls_key,
        "expires": fleet.clock.now() + timedelta(days=fleet.settings.certificate_days),
        "version": None,
        "assignment": None,
    }
    if not connection.execute(robots.update().filter_by(name=name).values(row)).rowcount:
        connection.execute(
            robots.insert(), row | {"name": name, "isolated": False, "assignments": 0}
        )
    roster.place(ledger, name, placement)
    roster_memory.remember(ledger, name)
    roster.note(ledger, "robot.enrolled", name, site=placement.site, hardware=placement.hardware)
    releases.assign_production(fleet, ledger, name)


def enrolment_of(fleet: Fleet, robot: str) -> Enrolment:
    with fleet.reading() as connection:
        certificate = releases.certificate_of(connection, robot)
        root = repository.pinned_root(connection)
    return Enrolment(
        certificate=certificate,
        fleet_key=fleet.public_key("enrolment"),
        ledger_key=fleet.public_key("ledger"),
        release_root=root,
    )


def renew(fleet: Fleet, robot: str) -> bytes:
    """A new certificate for the robot's registered key."""
    now, life = fleet.clock.now(), timedelta(days=fleet.settings.certificate_days)
    with fleet.transaction() as ledger:
        key = load_pem_public_key(roster.find(ledger.connection, robot).tls_key.encode())
        ledger.connection.execute(robots.update().filter_by(name=robot).values(expires=now + life))
        roster_memory.remember(ledger, robot)
    return fleet.authority.for_client("robot", robot, key, now, life)  # type: ignore[arg-type]


def move(
    fleet: Fleet,
    robot: str,
    *,
    site: str | None = None,
    hardware: str | None = None,
    subjects: Sequence[str] = (),
) -> Placement:
    """From now on. What the robot saw before stays its earlier subjects'."""
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        known = roster.find(ledger.connection, robot)
        placement = _placement(fleet, known, site, hardware, subjects)
        placement = roster.spelt(ledger.connection, placement)
        roster.place(ledger, robot, placement)
        roster_memory.remember(ledger, robot)
        ledger.connection.execute(invitations.delete().filter_by(robot=robot))  # it would undo this
        roster.note(ledger, "robot.moved", robot, site=placement.site, hardware=placement.hardware)
        if (placement.site, placement.hardware) != (known.site, known.hardware):
            releases.assign_production(fleet, ledger, robot)
    return placement


def isolate(fleet: Fleet, robot: str, *, lift: bool = False) -> None:
    """The gateway looks this up on every call, so it holds for open connections too."""
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        if roster.find(ledger.connection, robot).isolated == lift:
            changed = robots.update().filter_by(name=robot).values(isolated=not lift)
            ledger.connection.execute(changed)
            roster_memory.remember(ledger, robot)
            roster.note(ledger, "robot.readmitted" if lift else "robot.isolated", robot)
            releases.assign_production(fleet, ledger, robot)


def _placement(
    fleet: Fleet,
    known: Enrolled | None,
    site: str | None,
    hardware: str | None,
    subjects: Sequence[str],
) -> Placement:
    models = fleet.settings.hardware
    if not (subjects or known):
        raise InputError("name the person or household whose data the robot holds (--subject)")
    if hardware not in (*models, None) or (len(models) > 1 and not (hardware or known)):
        raise InputError(
            f"--hardware must be one of the models in fleet.toml, which are: {', '.join(models)}"
        )
    fields = {
        "site": site if site is not None else known.site if known else "default",
        "hardware": hardware or (known.hardware if known else models[0]),
        "subjects": subjects or (known and known.subjects),
    }
    return check(Placement, fields, "the robot")
