"""What the online key says that each robot should run."""

from collections.abc import Collection, Mapping
from pathlib import Path

from sqlalchemy import Connection, func, select

from covey.compliance.ledger.log import Ledger
from covey.core.errors import RefusedError
from covey.core.protocol.identity import Certificate
from covey.core.release_file import bundle
from covey.server.fleet import Fleet
from covey.server.robots.roster import enrolled, find
from covey.server.robots.selection import Selection
from covey.server.signing import ceremony, journal
from covey.server.signing.catalogue import manifest_of, require_approved
from covey.server.staging import record
from covey.server.staging.production import audience, in_production
from covey.server.storage.tables.releases import releases as releases_table
from covey.server.storage.tables.robots import robots as robots_table


def assign(
    fleet: Fleet, ledger: Ledger, robots: Collection[str], version: int, *, shadow: bool = False
) -> None:
    """As a shadow it only proposes, beside each robot's own policy, until the next assignment."""
    connection, changes = ledger.connection, {}
    require_approved(connection, version)
    if not shadow and manifest_of(connection, version).shadow_only:
        raise RefusedError(f"release {version} was signed for shadow running only")
    for name in robots:
        own, shadowed = assigned(connection, name)
        wanted = (own, version) if shadow else (version, None)
        if wanted != (own, shadowed):
            changes[name] = wanted
    _store(fleet, connection, changes)


def assign_production(fleet: Fleet, ledger: Ledger, name: str) -> None:
    """A robot that is trying a release stays on it, if the release is still for it."""
    robot = find(ledger.connection, name)
    trying = record.is_trying(ledger.connection, fleet.clock.now(), robot)
    if trying and robot.version and robot in audience(ledger.connection, robot.version):
        return
    place = Selection(sites=(robot.site,), hardware=(robot.hardware,))
    if not robot.isolated and (current := in_production(ledger.connection, place)):
        assign(fleet, ledger, [name], current.version)


def assigned(connection: Connection, robot: str) -> tuple[int | None, int | None]:
    """The release that it should run, and its shadow."""
    if not (stored := connection.scalar(select(robots_table.c.assignment).filter_by(name=robot))):
        return None, None
    assignment = bundle.Assignment.model_validate_json(stored)
    return assignment.version, assignment.shadow.version if assignment.shadow else None


def reissue(fleet: Fleet, ledger: Ledger, robots: Collection[str]) -> None:
    """Give each its assignment again, under a new serial number."""
    connection = ledger.connection
    current = {name: assigned(connection, name) for name in robots}
    _store(fleet, connection, current)
    for name in robots:
        if current[name][0] is None:
            assign_production(fleet, ledger, name)


def withdraw(fleet: Fleet, ledger: Ledger, reasons: Mapping[int, str]) -> None:
    """What the online key can do towards a revocation."""
    connection = ledger.connection
    for version, reason in reasons.items():
        unrevoked = releases_table.update().filter_by(version=version, revoked=None)
        connection.execute(unrevoked.values(revoked=reason))
    ceremony.draft_revocation(fleet, ledger, reasons.keys())
    current = {robot.name: assigned(connection, robot.name) for robot in enrolled(connection)}
    changes = {
        name: (None if own in reasons else own, None)
        for name, (own, shadow) in current.items()
        if own in reasons or shadow in reasons
    }
    _store(fleet, connection, changes)
    for name, (own, _) in changes.items():
        if own is None:
            assign_production(fleet, ledger, name)


def certificate_of(connection: Connection, robot: str) -> Certificate:
    stored = select(robots_table.c.certificate).filter_by(name=robot)
    return Certificate.model_validate_json(connection.scalars(stored).one())


def last_serial(connection: Connection) -> int:
    return connection.scalar(select(func.max(robots_table.c.assignments))) or 0


def key_file(fleet: Fleet, version: int) -> Path:
    return fleet.path / "keys" / f"bundle-{version}.key"


def _store(
    fleet: Fleet, connection: Connection, wanted: Mapping[str, tuple[int | None, int | None]]
) -> None:
    """Serial numbers are the fleet's, and are in the journal, so a robot's never goes back."""
    if not wanted:
        return
    serial = max(journal.counters(fleet).assignment, last_serial(connection)) + 1
    journal.record_counters(fleet, assignment=serial)
    for name, (version, shadow) in wanted.items():
        key = certificate_of(connection, name).identity.wrapping_key
        own, shadowed = (
            bundle.assign(name, key, n, key_file(fleet, n).read_bytes()) if n else None
            for n in (version, shadow)
        )
        stored = own and own.model_copy(update={"shadow": shadowed}).to_json()
        changes = {"version": version, "assignment": stored, "assignments": serial}
        connection.execute(robots_table.update().filter_by(name=name).values(changes))
