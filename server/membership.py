"""Take a robot through its life: invite, enrol, move, isolate, revoke and retire it."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Ledger
from covey.core.errors import InputError, RefusedError, give
from covey.core.protocol.gateway import Enrolment
from covey.core.protocol.identity import Identity, certify
from covey.core.protocol.token import Token
from covey.core.system.files import check
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots import invitations, journal, lifecycle, roster, wipes
from covey.server.robots.lifecycle import Dismissal, State, Step
from covey.server.robots.roster import Enrolled, Placement
from covey.server.signing import repository
from covey.server.storage.authority import Peer
from covey.server.storage.tables.robots import invitations as invitations_table
from covey.server.storage.tables.robots import robots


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
    """Make the token with which a robot enrols. It lasts `hours`, and replaces any earlier one.

    `subjects` are the people whose data the robot will hold. `again` is for an enrolled robot that
    has lost its keys. Raises `InputError` without a subject, or for hardware that fleet.toml lacks.

        token = invite(fleet, "dog-1", site="depot", subjects=["ada"]).text
    """
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        token = invitations.new_token(fleet, robot, hours)
        _check_step(ledger, robot, "invite again" if again else "invite")
        known = roster.find(ledger.connection, robot) if again else None
        placement = placement_of(fleet, known, site, hardware, subjects)
        invitations.keep(ledger, token, roster.spelt(ledger.connection, placement))
    return token


def uninvite(fleet: Fleet, robot: str) -> None:
    """Withdraw a token that has not been used, also one that would give a robot new keys.

    Raises `InputError` if the robot has none.

        uninvite(fleet, "dog-1")
    """
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        state = invitations.state_of(ledger.connection, fleet.clock.now(), robot)
        if state == "unknown":
            known = roster.find(ledger.connection, robot)
            raise InputError(f"{known.name} has no unused invitation; revoke or retire it instead")
        lifecycle.after(robot, state, "uninvite")
        invitations.withdraw(ledger, robot)


def state_of(connection: Connection, now: datetime, robot: str) -> State:
    """Say where a robot is in its life."""
    if robot.isprintable() and (enrolled := roster.enrolled(connection, robot)):
        return enrolled[0].state
    return invitations.state_of(connection, now, robot)


def redeem(fleet: Fleet, peer: Peer, identity: Identity, tls_key: str) -> tuple[Enrolment, bytes]:
    """The robot that used a token may ask again, in case the answer was lost."""
    with fleet.transaction() as ledger:
        query = select(invitations_table).filter_by(robot=peer.name, key=peer.key, lapse=None)
        invitation = ledger.connection.execute(query).first()
        if peer.role != "invited" or invitation is None or identity.robot != peer.name:
            raise RefusedError("the token was replaced or withdrawn; ask for a new one")
        if invitation.used_by not in (None, tls_key):
            raise RefusedError("the token has been used; ask for a new one")
        if invitation.expires <= fleet.clock.now():
            raise RefusedError("the token has expired; ask for a new one")
        if invitation.used_by is None:
            enrol(fleet, ledger, identity, tls_key, Placement.model_validate(invitation.placement))
            used = invitations_table.update().filter_by(robot=peer.name)
            ledger.connection.execute(used.values(used_by=tls_key, placement=None))
    return enrolment_of(fleet, peer.name), renew(fleet, peer.name)


def enrol(
    fleet: Fleet, ledger: Ledger, identity: Identity, tls_key: str, placement: Placement
) -> None:
    connection, name = ledger.connection, identity.robot
    if connection.scalar(select(robots.c.name).filter_by(tls_key=tls_key)) not in (None, name):
        raise RefusedError("another robot has that key; enrol in a new, empty folder")
    known = next(iter(roster.enrolled(connection, name)), None)
    state = lifecycle.after(name, known.state if known else "unknown", "enrol")
    row = {
        "isolated": state == "isolated",
        "dismissal": None,
        "certificate": certify(identity, fleet.key("enrolment")).model_dump_json(),
        "tls_key": tls_key,
        "expires": fleet.clock.now() + timedelta(days=fleet.settings.certificate_days),
        "version": None,
        "assignment": None,
    }
    if not connection.execute(robots.update().filter_by(name=name).values(row)).rowcount:
        connection.execute(robots.insert(), row | {"name": name, "assignments": 0})
    roster.place(ledger, name, placement)
    if known and _is_handover(known, roster.spelt(connection, placement)):
        _hand_over(ledger, name, keep_data=False)
    journal.record(ledger, name)
    roster.note(ledger, "robot.enrolled", name, site=placement.site, hardware=placement.hardware)
    assignments.assign_production(fleet, ledger, name)


def enrolment_of(fleet: Fleet, robot: str) -> Enrolment:
    with fleet.reading() as connection:
        certificate = assignments.certificate_of(connection, robot)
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
        known = roster.find(ledger.connection, robot)
        if known.dismissal:
            raise RefusedError(f"the fleet has {known.dismissal} this robot")
        key = load_pem_public_key(known.tls_key.encode())
        ledger.connection.execute(robots.update().filter_by(name=robot).values(expires=now + life))
        journal.record(ledger, robot)
    return fleet.authority.for_client("robot", robot, key, now, life)  # type: ignore[arg-type]


def move(
    fleet: Fleet,
    robot: str,
    *,
    site: str | None = None,
    hardware: str | None = None,
    subjects: Sequence[str] = (),
    keep_data: bool = False,
) -> Placement:
    """Change a robot's site, hardware or subjects from now on, and return all three.

    If a subject leaves it, that is a handover: the robot is ordered to erase all that it holds,
    unless `keep_data` is set. What is kept, there or on the server, stays its earlier subjects'.
    Raises `InputError` for an unknown robot or hardware.

        move(fleet, "dog-1", site="harbour", subjects=["grace"])
    """
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        _check_step(ledger, robot, "move")
        known = roster.find(ledger.connection, robot)
        placement = placement_of(fleet, known, site, hardware, subjects)
        placement = roster.spelt(ledger.connection, placement)
        roster.place(ledger, robot, placement)
        invitations.withdraw(ledger, robot)  # it would undo this
        roster.note(ledger, "robot.moved", robot, site=placement.site, hardware=placement.hardware)
        if _is_handover(known, placement):
            _hand_over(ledger, robot, keep_data=keep_data)
        journal.record(ledger, robot)
        if (placement.site, placement.hardware) != (known.site, known.hardware):
            assignments.assign_production(fleet, ledger, robot)
    return placement


def isolate(fleet: Fleet, robot: str, *, lift: bool = False) -> None:
    """Refuse a robot's training, uploads and new releases at once, or with `lift` allow them again.

    It still checks in, and takes erasure orders and revocations. Raises `InputError` for an unknown
    robot.

        isolate(fleet, "dog-1")
    """
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        if _check_step(ledger, robot, "readmit" if lift else "isolate"):
            changed = robots.update().filter_by(name=robot).values(isolated=not lift)
            ledger.connection.execute(changed)
            journal.record(ledger, robot)
            roster.note(ledger, "robot.readmitted" if lift else "robot.isolated", robot)
            assignments.assign_production(fleet, ledger, robot)


def revoke(fleet: Fleet, robot: str) -> None:
    """Stop trusting a robot that is stolen or lost, at once.

    From now on it can only fetch an order to erase everything, and acknowledge it. A robot that has
    not enrolled yet loses its invitation. Raises `InputError` for an unknown robot.

        revoke(fleet, "dog-1")
    """
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        if _check_step(ledger, robot, "revoke") == "revoked":
            _dismiss(ledger, robot, "revoked")
        invitations.withdraw(ledger, robot)


def retire(fleet: Fleet, robot: str) -> None:
    """Take a robot out of service, and order it to erase everything.

    Raises `InputError` for an unknown robot.

        retire(fleet, "dog-1")
    """
    with fleet.transaction() as ledger:
        robot = roster.spelling(ledger.connection, robot)
        if _check_step(ledger, robot, "retire"):
            _dismiss(ledger, robot, "retired")
        invitations.withdraw(ledger, robot)


def _check_step(ledger: Ledger, robot: str, step: Step) -> State | None:
    """Check that the robot's state allows the step. Gives the new state, if it is another."""
    before = state_of(ledger.connection, ledger.clock.now(), robot)
    after = lifecycle.after(robot, before, step)
    return None if after == before else after


def _dismiss(ledger: Ledger, robot: str, dismissal: Dismissal) -> None:
    changes = {"dismissal": dismissal, "isolated": True, "version": None, "assignment": None}
    ledger.connection.execute(robots.update().filter_by(name=robot).values(changes))
    wipe = wipes.order(ledger.connection, robot, dismissal, ledger.clock.now())
    journal.record(ledger, robot)
    roster.note(ledger, f"robot.{dismissal}", robot, wipe=wipe.id)


def _is_handover(known: Enrolled, placement: Placement) -> bool:
    return not set(known.subjects) <= set(placement.subjects)


def _hand_over(ledger: Ledger, robot: str, *, keep_data: bool) -> None:
    """The robot has its new subjects already."""
    time = roster.find(ledger.connection, robot).subjects_since or ledger.clock.now()
    wipe = None if keep_data else wipes.order(ledger.connection, robot, "handover", time).id
    roster.note(ledger, "robot.handed_over", robot, wipe=wipe)


def placement_of(
    fleet: Fleet,
    known: Enrolled | None,
    site: str | None,
    hardware: str | None,
    subjects: Sequence[str],
) -> Placement:
    """Check where a robot is to work. What is left out stays as it is for a `known` robot."""
    models = fleet.settings.hardware
    if not (subjects or known):
        raise InputError(
            "name the person or household whose data the robot holds",
            give("give {}", "subjects", advice="enter at least one subject"),
        )
    if hardware not in (*models, None) or (len(models) > 1 and not (hardware or known)):
        raise InputError(
            f"its hardware must be one of the models in fleet.toml, which are: {', '.join(models)}",
            give("give one as {}", "hardware"),
        )
    usual_site = known.site if known else "default"
    fields = {
        "site": usual_site if site is None else site,
        "hardware": hardware or (known.hardware if known else models[0]),
        "subjects": subjects or (known and known.subjects),
    }
    return check(Placement, fields, "the robot")
