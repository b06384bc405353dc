"""Make a validated policy a release: encrypt it, sign it, and assign it to robots."""

import os
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Connection, func, select

from covey.compliance.ledger import Ledger
from covey.core import bundle
from covey.core.bundle import Manifest
from covey.core.errors import InputError, RefusedError
from covey.core.files import remove, write_atomically
from covey.core.identity import Certificate
from covey.core.runtime import PolicyRuntime
from covey.core.spend import Spend
from covey.server.fleet import Fleet
from covey.server.judge import MARGINS, Stage
from covey.server.repository import Approvals
from covey.server.roster import Enrolled, enrolled, find
from covey.server.selection import EVERYONE, Selection
from covey.server.tables.releases import releases as releases_table
from covey.server.tables.robots import robots as robots_table
from covey.server.tables.rollout import stages as stages_table
from covey.server.tables.runs import runs as runs_table
from covey.simulation.verdicts import Validation


def create(
    fleet: Fleet,
    onnx: bytes,
    validation: Validation | None,
    *,
    selection: Selection = EVERYONE,
    override: str | None = None,
) -> Manifest:
    """Past the first release, this very file must have passed its gates, or be overridden."""
    runtime = PolicyRuntime(onnx)
    if runtime.header.contract != fleet.contract:
        raise RefusedError("the policy's contract is not the fleet's")
    with fleet.transaction() as ledger:
        connection = ledger.connection
        parent = in_production(connection, selection)
        passed = parent is None or (
            validation is not None
            and validation.passed
            and validation.candidate_sha256 == runtime.sha256
            and validation.current_sha256 == parent.policy_sha256
        )
        if not (passed or override):
            raise RefusedError("this policy has not passed its gates against the one in production")
        trained = select(runs_table.c.privacy).filter_by(policy_sha256=runtime.sha256)
        privacy = connection.scalars(trained).first()
        manifest = Manifest(
            version=(connection.scalar(select(func.max(releases_table.c.version))) or 0) + 1,
            parent=parent.version if parent else None,
            day=fleet.clock.now().date(),
            hardware=selection.hardware or fleet.settings.hardware,
            policy_sha256=runtime.sha256,
            privacy=Spend.model_validate(privacy) if privacy else None,
            gated_by_clips=bool(parent and parent.gated_by_clips)
            or bool(validation and validation.used_clips),
            overridden=not passed,
        )
        key, fields = os.urandom(32), manifest.model_dump(mode="json")
        write_atomically(_key_file(fleet, manifest.version), key, private=True)
        results = validation.model_dump(mode="json") if validation else None
        row = {"version": manifest.version, "manifest": fields, "validation": results}
        connection.execute(releases_table.insert(), row | {"selection": selection.model_dump()})
        ledger.append("release.signed", **fields, override=None if passed else override)
        Approvals(fleet).add_bundle(bundle.seal(onnx, key), manifest)
    return manifest


def manifest_of(connection: Connection, version: int) -> Manifest:
    found = connection.scalar(select(releases_table.c.manifest).filter_by(version=version))
    if found is None:
        raise InputError(f"there is no release {version}; see `covey release list`")
    return Manifest.model_validate(found)


def listed(connection: Connection) -> list[Manifest]:
    found = connection.scalars(select(releases_table.c.manifest).order_by(releases_table.c.version))
    return [Manifest.model_validate(each) for each in found]


def of_policy(connection: Connection, sha256: str | None) -> Manifest | None:
    return next((each for each in listed(connection) if each.policy_sha256 == sha256), None)


def selection_of(connection: Connection, version: int) -> Selection:
    found = select(releases_table.c.selection).filter_by(version=version)
    return Selection.model_validate(connection.scalar(found))


def in_production(connection: Connection, selection: Selection = EVERYONE) -> Manifest | None:
    """The newest release of the narrowest selection that covers them."""
    for version, theirs in _productions(connection):
        if theirs.covers(selection):
            return manifest_of(connection, version)
    return None


def audience(connection: Connection, version: int) -> list[Enrolled]:
    """It leaves out the robots that have the policy of a narrower selection."""
    selection, productions = selection_of(connection, version), _productions(connection)
    own = [each for _, each in productions if each.breadth < selection.breadth]
    return [
        robot
        for robot in enrolled(connection)
        if selection.holds(robot.site, robot.hardware)
        and not any(each.holds(robot.site, robot.hardware) for each in own)
        and not robot.isolated
    ]


def policy(fleet: Fleet, version: int) -> bytes:
    with fleet.reading() as connection:
        manifest = manifest_of(connection, version)
    key = _key_file(fleet, version).read_bytes()
    return bundle.unseal(Approvals(fleet).bundle(version), key, manifest)


def production_version(fleet: Fleet, selection: Selection = EVERYONE) -> int:
    with fleet.reading() as connection:
        if (manifest := in_production(connection, selection)) is None:
            raise RefusedError("no release is in production")
    return manifest.version


def assign(
    fleet: Fleet, ledger: Ledger, robots: Collection[str], version: int, *, shadow: bool = False
) -> None:
    """As a shadow it only proposes, beside each robot's own policy. Any other assignment ends that."""
    connection, table = ledger.connection, robots_table
    if version in revoked(connection):
        raise RefusedError(f"release {version} is revoked")
    for name in robots:
        own, beside = assigned(connection, name)
        wanted = (own, version) if shadow else (version, None)
        if wanted[0] and wanted != (own, beside):
            wrapping_key = certificate_of(connection, name).identity.wrapping_key
            main, second = (
                each
                and bundle.assign(name, wrapping_key, each, _key_file(fleet, each).read_bytes())
                for each in wanted
            )
            assert main
            changes = {
                "version": wanted[0],
                "assignment": main.model_copy(update={"shadow": second}).to_json(),
                "assignments": table.c.assignments + 1,
            }
            connection.execute(table.update().filter_by(name=name).values(changes))


def assigned(connection: Connection, robot: str) -> tuple[int | None, int | None]:
    """The release that it should run, and its shadow."""
    if not (stored := connection.scalar(select(robots_table.c.assignment).filter_by(name=robot))):
        return None, None
    found = bundle.Assignment.model_validate_json(stored)
    return found.version, found.shadow and found.shadow.version


def revoked(connection: Connection) -> dict[int, str]:
    """With the reason for each."""
    columns = releases_table.c
    rows = connection.execute(select(columns.version, columns.revoked))
    return {version: reason for version, reason in rows if reason is not None}


def revoke(fleet: Fleet, versions: Collection[int], reason: str) -> None:
    """Take robots off these releases, and never assign them again."""
    with fleet.transaction() as ledger:
        connection = ledger.connection
        for version in versions:
            manifest_of(connection, version)
            connection.execute(
                releases_table.update().filter_by(version=version).values(revoked=reason)
            )
        ledger.append("release.revoked", versions=sorted(versions), reason=reason)
        for robot in enrolled(connection):
            if set(assigned(connection, robot.name)) & set(versions):
                assign_production(fleet, ledger, robot.name)


def assign_production(fleet: Fleet, ledger: Ledger, name: str) -> None:
    """A robot that is trying a release stays on it, if the release is still for it."""
    robot, stages = find(ledger.connection, name), stages_table
    last = ledger.connection.execute(select(stages).order_by(stages.c.id.desc()).limit(1)).first()
    trying = last and last.stage in MARGINS and last.version == robot.version
    trying = trying and robot.version not in revoked(ledger.connection)
    if trying and robot.version and robot in audience(ledger.connection, robot.version):
        return
    its_own = Selection(sites=(robot.site,), hardware=(robot.hardware,))
    if not robot.isolated and (current := in_production(ledger.connection, its_own)):
        assign(fleet, ledger, [name], current.version)


def certificate_of(connection: Connection, robot: str) -> Certificate:
    stored = select(robots_table.c.certificate).filter_by(name=robot)
    return Certificate.model_validate_json(connection.scalars(stored).one())


def delegate(fleet: Fleet, *, revoke: bool = False) -> None:
    """Let the server sign what passes its gates on the schedule, or take that back."""
    with fleet.transaction() as ledger:
        ledger.append("release.key_revoked" if revoke else "release.key_delegated")
        if revoke:
            remove(_delegated_key(fleet))
        else:
            secret = Approvals(fleet).release_key().private_bytes_raw()
            write_atomically(_delegated_key(fleet), secret, private=True)


def is_delegated(fleet: Fleet) -> bool:
    return _delegated_key(fleet).exists()


def _productions(connection: Connection) -> list[tuple[int, Selection]]:
    """Narrowest first, and then newest."""
    stages, releases = stages_table, releases_table
    query = select(releases.c.version, releases.c.selection).filter_by(revoked=None).join(stages)
    rows = connection.execute(query.filter_by(stage=Stage.PRODUCTION).order_by(stages.c.id.desc()))
    found = [(row.version, Selection.model_validate(row.selection)) for row in rows]
    return sorted(found, key=lambda pair: pair[1].breadth)


def _delegated_key(fleet: Fleet) -> Path:
    return fleet.path / "keys" / "release.key"


def _key_file(fleet: Fleet, version: int) -> Path:
    return fleet.path / "keys" / f"bundle-{version}.key"
