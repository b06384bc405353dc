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
from covey.server.signing.catalogue import manifest_of, protocols, require_approved
from covey.server.staging import record
from covey.server.staging.production import audience, in_production
from covey.server.storage.tables.releases import releases as releases_table
from covey.server.storage.tables.robots import robots as robots_table


def assign(
    fleet: Fleet, ledger: Ledger, robots: Collection[str], version: int, *, shadow: bool = False
) -> None:
    """As a shadow it only proposes, beside each robot's own policy, until the next assignment.

    A robot whose software is too old for the release is passed over.
    """
    connection, changes = ledger.connection, {}
    require_approved(connection, version)
    if not shadow and manifest_of(connection, version).shadow_only:
        raise RefusedError(f"release {version} was signed for shadow running only")
    is_too_old = robots_table.c.protocol < protocols(connection)[version]
    too_old = set(connection.scalars(select(robots_table.c.name).where(is_too_old)))
    for name in robots:
        own, shadowed = assigned(connection, name)
        wanted = (own, version) if shadow else (version, None)
        if wanted != (own, shadowed) and name not in too_old:
            changes[name] = wanted
    _store(fleet, connection, changes)


def assign_production(fleet: Fleet, ledger: Ledger, name: str) -> None:
    """A robot that is trying a release stays on it, if the release is still for it."""
    robot = find(ledger.connection, name)
    trying = record.is_trying(ledger.connection, fleet.clock.now(), robot)
    if trying and robot.version and robot in audience(ledger.connection, robot.version):
        return
    place = Selection(sites=(robot.site,), hardware=(robot.hardware,))
    if not robot.isolated and (current := in_production(ledger.connection, place, robot.protocol)):
        assign(fleet, ledger, [name], current.version)


def record_protocol(fleet: Fleet, name: str, protocol: int) -> None:
    """Keep the protocol number that a robot gave as it checked in, and assign what it can run.

    An upgraded robot gets the release that it was too old for. One that turns out to be old loses
    an assignment that it would download and refuse at every check-in.
    """
    with fleet.transaction() as ledger:
        connection = ledger.connection
        before, needed = find(connection, name), protocols(connection)
        connection.execute(robots_table.update().filter_by(name=name).values(protocol=protocol))
        if all(before.speaks(least) == (protocol >= least) for least in needed.values()):
            return
        own, shadow = (
            version if version and needed[version] <= protocol else None
            for version in assigned(connection, name)
        )
        _store(fleet, connection, {name: (own, shadow)})
        assign_production(fleet, ledger, name)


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
