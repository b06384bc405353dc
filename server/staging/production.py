"""Which release is in production, and for which robots."""

from sqlalchemy import Connection

from covey.core.errors import RefusedError
from covey.core.policy.manifest import Manifest
from covey.server.fleet import Fleet
from covey.server.robots.roster import Enrolled, enrolled
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.signing.catalogue import listed, manifest_of, revoked, selection_of
from covey.server.staging import record
from covey.server.staging.record import Step


def reusable(
    connection: Connection, sha256: str, selection: Selection, *, shadow_only: bool = False
) -> Manifest | None:
    """One for these robots, that they run or that can still be rolled out to them."""
    running, barred = in_production(connection, selection), revoked(connection)
    matching = [
        manifest
        for manifest in listed(connection)
        if manifest.policy_sha256 == sha256
        and manifest.version not in barred
        and manifest.shadow_only <= shadow_only
        and selection_of(connection, manifest.version) == selection
        and (running and running.version) in (manifest.version, manifest.parent)
    ]
    return max(
        matching,
        key=lambda manifest: (manifest.shadow_only == shadow_only, manifest.version),
        default=None,
    )


def in_production(connection: Connection, selection: Selection = EVERYONE) -> Manifest | None:
    """The newest release of the narrowest selection that covers them."""
    for version, served_robots in record.productions(connection):
        if served_robots.covers(selection):
            return manifest_of(connection, version)
    return None


def production_version(fleet: Fleet, selection: Selection = EVERYONE) -> int:
    with fleet.reading() as connection:
        if (manifest := in_production(connection, selection)) is None:
            raise RefusedError("no release is in production")
    return manifest.version


def audience(
    connection: Connection, version: int, among: list[Enrolled] | None = None
) -> list[Enrolled]:
    """It leaves out the robots that have the policy of a narrower selection."""
    selection, productions = selection_of(connection, version), record.productions(connection)
    own = [served for _, served in productions if served.breadth < selection.breadth]
    return [
        robot
        for robot in (enrolled(connection) if among is None else among)
        if selection.holds(robot.site, robot.hardware)
        and not any(selection.holds(robot.site, robot.hardware) for selection in own)
        and not robot.isolated
    ]


def served(
    connection: Connection, live: list[tuple[Step, record.ReleaseAudience]], step: Step
) -> list[Enrolled]:
    """The robots that have this rollout's release when they are trying none."""
    return [robot for robot in enrolled(connection) if record.serving(live, robot) == step]
