"""Which release is in production, and for which robots."""

from sqlalchemy import Connection

from covey.core.errors import RefusedError
from covey.core.policy.manifest import Manifest
from covey.core.release_file.compatibility import FIRST_PROTOCOL
from covey.server.fleet import Fleet
from covey.server.robots.roster import Enrolled, enrolled
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.signing.catalogue import listed, manifest_of, protocols, revoked, selection_of
from covey.server.staging import record
from covey.server.staging.record import Step


def reusable(
    connection: Connection, sha256: str, selection: Selection, *, shadow_only: bool = False
) -> Manifest | None:
    """Find a release of this policy that these robots run, or that can be rolled out to them."""
    running, revoked_versions = in_production(connection, selection), revoked(connection)
    matching = [
        manifest
        for manifest in listed(connection)
        if manifest.policy_sha256 == sha256
        and manifest.version not in revoked_versions
        and manifest.shadow_only <= shadow_only
        and selection_of(connection, manifest.version) == selection
        and (running and running.version) in (manifest.version, manifest.parent)
    ]
    return max(
        matching,
        key=lambda manifest: (manifest.shadow_only == shadow_only, manifest.version),
        default=None,
    )


def in_production(
    connection: Connection, selection: Selection = EVERYONE, protocol: int | None = None
) -> Manifest | None:
    """The newest release of the narrowest selection that covers them, and that `protocol` runs."""
    for step, served_robots in record.live(connection):
        can_run = protocol is None or protocol >= served_robots.protocol
        if served_robots.covers(selection) and can_run:
            return manifest_of(connection, step.version)
    return None


def production_version(fleet: Fleet, selection: Selection = EVERYONE) -> int:
    with fleet.reading() as connection:
        if (manifest := in_production(connection, selection)) is None:
            raise RefusedError("no release is in production")
    return manifest.version


def audience(
    connection: Connection,
    version: int,
    among: list[Enrolled] | None = None,
    *,
    outdated: bool = False,
) -> list[Enrolled]:
    """The robots that a release is for, less those that have a narrower selection's policy.

    They are those whose software can run it, or with `outdated` the others.
    """
    selection, protocol = selection_of(connection, version), protocols(connection)[version]
    narrower = [other for _, other in record.live(connection) if other.breadth < selection.breadth]
    return [
        robot
        for robot in (enrolled(connection) if among is None else among)
        if robot.is_in(selection)
        and not any(other.serves(robot) for other in narrower)
        and not robot.isolated
        and robot.speaks(protocol) != outdated
    ]


def rollout_audience(
    connection: Connection,
    rollout: record.Rollout,
    among: list[Enrolled] | None = None,
    *,
    outdated: bool = False,
) -> list[Enrolled]:
    """The release's audience at the sites of this rollout, which need not be stored yet."""
    stored = record.audiences(connection).get(rollout.id)
    sites = stored or record.ReleaseAudience(only=rollout.sites)
    robots = audience(connection, rollout.version, among, outdated=outdated)
    return [robot for robot in robots if robot.is_in(sites)]


def outdated(connection: Connection, rollout: record.Rollout) -> list[str]:
    """The robots that a rollout passes over, because their software is too old for its release."""
    if protocols(connection)[rollout.version] == FIRST_PROTOCOL:
        return []
    return [robot.name for robot in rollout_audience(connection, rollout, outdated=True)]


def served(connection: Connection, live: record.LiveRollouts, step: Step) -> list[Enrolled]:
    """The robots that have this rollout's release when they are trying none."""
    return [robot for robot in enrolled(connection) if record.serving(live, robot) == step]
