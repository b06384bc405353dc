"""Make a validated policy a release: encrypt it, sign it, and assign it to robots."""

import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

from sqlalchemy import Connection, func, select

from covey.compliance.ledger import Ledger
from covey.core import bundle, release_file
from covey.core.errors import InputError, RefusedError
from covey.core.files import check, refuse_existing, write_atomically
from covey.core.identity import Certificate
from covey.core.manifest import Manifest
from covey.core.release_file import Verified
from covey.core.runtime import PolicyRuntime
from covey.server import repository
from covey.server.fleet import Fleet
from covey.server.judge import MARGINS, Stage
from covey.server.roster import Enrolled, enrolled, find
from covey.server.selection import EVERYONE, Selection
from covey.server.signing import ceremony, drafts, manifests, memory, upkeep
from covey.server.signing.drafts import Standing
from covey.server.signing.keys import Keyring
from covey.server.tables.releases import releases as releases_table
from covey.server.tables.robots import robots as robots_table
from covey.server.tables.rollout import stages as stages_table
from covey.simulation.verdicts import Validation

_log = logging.getLogger(__name__)
_REASON_CHARACTERS = 500


def create(
    fleet: Fleet,
    onnx: bytes,
    validation: Validation | None,
    *,
    selection: Selection = EVERYONE,
    override: str | None = None,
    shadow_only: bool = False,
    keys: Keyring | None = None,
) -> Manifest:
    """Past the first release, this very file must have passed its gates, or be overridden.

    One that is for shadows only needs neither, since no robot lets it act.
    If `keys` do not reach the threshold, the release waits for the others' signatures.
    """
    if len(onnx) > bundle.MAX_POLICY_BYTES:
        raise InputError(f"the policy is larger than {bundle.MAX_POLICY_BYTES:,} bytes")
    if (runtime := PolicyRuntime(onnx)).header.contract != fleet.contract:
        raise RefusedError("the policy's contract is not the fleet's")
    if validation and validation.candidate_sha256 != runtime.sha256:
        validation = None
    override, unlocked = override and _reason(override), ceremony.unlock(fleet, keys, "release")
    with fleet.transaction() as ledger:
        connection = ledger.connection
        parent, earlier = in_production(connection, selection), listed(connection)
        barred = {each.policy_sha256 for each in earlier if each.version in revoked(connection)}
        objection = _objection(validation, parent) if earlier and not shadow_only else None
        objection = "it was revoked" if runtime.sha256 in barred else objection
        if objection and not override:
            raise RefusedError(f"this policy has not passed its gates: {objection}")
        used = max(memory.counters(fleet).release, 0, *(each.version for each in earlier))
        fields = {
            "version": used + 1,
            "parent": parent and parent.version,
            "day": fleet.clock.now().date(),
            "hardware": selection.hardware or fleet.settings.hardware,
            "policy_sha256": runtime.sha256,
            "overridden": bool(objection),
            "shadow_only": shadow_only,
            "contract": fleet.contract,
            **manifests.ancestry(connection, runtime.sha256, parent),
            **manifests.findings(validation, parent),
        }
        manifest, key = check(Manifest, fields, "the release"), os.urandom(32)
        sealed = bundle.seal(manifest, onnx, key)
        ceremony.require_free(connection)
        memory.count(fleet, release=manifest.version)
        write_atomically(_key_file(fleet, manifest.version), key, private=True)
        write_atomically(repository.bundle_file(fleet, manifest.version), sealed)
        row = {
            "version": manifest.version,
            "manifest": manifest.model_dump(mode="json"),
            "selection": selection.model_dump(),
            "validation": validation and validation.model_dump(mode="json"),
        }
        connection.execute(releases_table.insert(), row)
        waits = ceremony.approve(fleet, ledger, manifest, sealed, unlocked).missing
        facts = manifest.model_dump(mode="json", exclude={"contract", "certified"})
        kind = "release.drafted" if waits else "release.signed"
        ledger.append(kind, **facts, override=override if objection else None)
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
    """The newest that may control a robot, or else the newest."""
    found = [each for each in listed(connection) if each.policy_sha256 == sha256]
    return max(found, key=lambda each: (not each.shadow_only, each.version), default=None)


def usable(
    connection: Connection, sha256: str | None, *, shadow_only: bool = False
) -> Manifest | None:
    """The release that makes signing this policy again needless."""
    found = of_policy(connection, sha256)
    serves = found and found.version not in revoked(connection) and found.shadow_only <= shadow_only
    return found if serves else None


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
        manifest_of(connection, version)
    sealed = repository.bundle_file(fleet, version).read_bytes()
    return bundle.unseal(sealed, _key_file(fleet, version).read_bytes())


def export(fleet: Fleet, version: int, out: Path, *, with_key: bool = False) -> Verified:
    """Without its key, the policy in the file stays encrypted."""
    refuse_existing(out)
    with fleet.transaction() as ledger:
        connection = ledger.connection
        _require_approved(connection, version)
        roots, signed = repository.roots(connection), repository.published(connection)
        sealed = repository.bundle_file(fleet, version).read_bytes()
        key = _key_file(fleet, version).read_bytes() if with_key else b""
        ledger.append("release.exported", version=version, with_key=with_key)
        data = release_file.pack(roots, signed.targets_json, sealed, key)
        write_atomically(out, data, private=with_key)
    return release_file.verify(out)


def production_version(fleet: Fleet, selection: Selection = EVERYONE) -> int:
    with fleet.reading() as connection:
        if (manifest := in_production(connection, selection)) is None:
            raise RefusedError("no release is in production")
    return manifest.version


def assign(
    fleet: Fleet, ledger: Ledger, robots: Collection[str], version: int, *, shadow: bool = False
) -> None:
    """As a shadow it only proposes, beside each robot's own policy, until the next assignment."""
    connection, changes = ledger.connection, {}
    _require_approved(connection, version)
    if not shadow and manifest_of(connection, version).shadow_only:
        raise RefusedError(f"release {version} was signed for shadow running only")
    for name in robots:
        own, beside = assigned(connection, name)
        if (wanted := (own, version) if shadow else (version, None)) != (own, beside):
            changes[name] = wanted
    _direct(fleet, connection, changes)


def reissue(fleet: Fleet, ledger: Ledger, robots: Collection[str]) -> None:
    """Give each its assignment again, under a new serial number."""
    connection = ledger.connection
    now = {name: assigned(connection, name) for name in robots}
    _direct(fleet, connection, now)
    for name in robots:
        if now[name][0] is None:
            assign_production(fleet, ledger, name)


def assigned(connection: Connection, robot: str) -> tuple[int | None, int | None]:
    """The release that it should run, and its shadow."""
    if not (stored := connection.scalar(select(robots_table.c.assignment).filter_by(name=robot))):
        return None, None
    found = bundle.Assignment.model_validate_json(stored)
    return found.version, found.shadow.version if found.shadow else None


def revoked(connection: Connection) -> dict[int, str]:
    """With the reason for each."""
    columns = releases_table.c
    rows = connection.execute(select(columns.version, columns.revoked))
    return {version: reason for version, reason in rows if reason is not None}


def states(connection: Connection) -> dict[int, Literal["signed", "drafted", "revoked"]]:
    approved, barred = repository.published(connection).targets.signed.targets, revoked(connection)
    return {
        version: "revoked"
        if version in barred
        else ("signed" if bundle.bundle_target(version) in approved else "drafted")
        for version in connection.scalars(select(releases_table.c.version))
    }


def revoke(
    fleet: Fleet,
    versions: Collection[int],
    reason: str,
    *,
    keys: Keyring | None = None,
    stop_robots: bool = False,
) -> Standing | None:
    """The server takes robots off them at once. Robots bar them when the release keys have signed.

    Gives the change that still awaits signatures, if `keys` were not enough or could not be opened.
    """
    reasons = dict.fromkeys(versions, _reason(reason))
    with fleet.transaction() as ledger:
        connection, counters = ledger.connection, memory.counters(fleet)
        for version in versions:
            if not 0 < version <= counters.release:  # a restore may have lost its row
                manifest_of(connection, version)
        withdraw(fleet, ledger, reasons)
        if not (stop_robots or in_production(connection)):
            raise RefusedError(
                "no release would be left in production, and robots would have no policy; "
                "roll out another first, or give --stop-robots"
            )
        ledger.append("release.revoked", versions=sorted(versions), reason=_reason(reason))
        memory.count(fleet, revoked=reasons | counters.revoked)
        draft = ceremony.pending(connection)
    if draft is None:
        return None
    if ceremony.only_revokes(draft):
        try:
            if not ceremony.sign(fleet, draft, keys).missing:
                return None
        except InputError as error:
            _log.warning("the revocation is not signed: %s", error)
    with fleet.reading() as connection:
        return drafts.standing(ceremony.pending(connection) or draft)


def withdraw(fleet: Fleet, ledger: Ledger, reasons: Mapping[int, str]) -> None:
    """What the online key can do towards a revocation."""
    connection = ledger.connection
    for version, reason in reasons.items():
        unrevoked = releases_table.update().filter_by(version=version, revoked=None)
        connection.execute(unrevoked.values(revoked=reason))
    ceremony.bar(fleet, ledger, reasons.keys())
    now = {each.name: assigned(connection, each.name) for each in enrolled(connection)}
    left = {
        name: (None if own in reasons else own, None)
        for name, (own, beside) in now.items()
        if own in reasons or beside in reasons
    }
    _direct(fleet, connection, left)
    for name, (own, _) in left.items():
        if own is None:
            assign_production(fleet, ledger, name)


def assign_production(fleet: Fleet, ledger: Ledger, name: str) -> None:
    """A robot that is trying a release stays on it, if the release is still for it."""
    robot, stages = find(ledger.connection, name), stages_table
    last = ledger.connection.execute(select(stages).order_by(stages.c.id.desc()).limit(1)).first()
    trying = last and last.stage in MARGINS and last.version == robot.version
    if trying and robot.version and robot in audience(ledger.connection, robot.version):
        return
    its_own = Selection(sites=(robot.site,), hardware=(robot.hardware,))
    if not robot.isolated and (current := in_production(ledger.connection, its_own)):
        assign(fleet, ledger, [name], current.version)


def certificate_of(connection: Connection, robot: str) -> Certificate:
    stored = select(robots_table.c.certificate).filter_by(name=robot)
    return Certificate.model_validate_json(connection.scalars(stored).one())


def delegate(fleet: Fleet, *, revoke: bool = False, keys: Keyring | None = None) -> None:
    upkeep.delegate(fleet, revoke=revoke, ring=keys)


def is_delegated(fleet: Fleet) -> bool:
    return upkeep.status(fleet).delegated


def _objection(validation: Validation | None, parent: Manifest | None) -> str | None:
    if validation is None:
        return "this very file has not been validated; run `covey validate`, or give --override"
    if not validation.passed:
        failed = ", ".join(gate.name for gate in validation.gates if not gate.passed)
        return f"it failed {failed or 'to meet any'}"
    if parent is None or validation.current_sha256 != parent.policy_sha256:
        return "it was not compared with the one in production; validate it again"
    return None


def _reason(text: str) -> str:
    if not 0 < len(reason := " ".join(text.split())) <= _REASON_CHARACTERS:
        raise InputError(f"give a reason of 1 to {_REASON_CHARACTERS} characters")
    return reason.encode(errors="replace").decode()


def _require_approved(connection: Connection, version: int) -> None:
    if (state := states(connection).get(version)) is None:
        raise InputError(f"there is no release {version}; see `covey release list`")
    if state == "revoked":
        raise RefusedError(f"release {version} is revoked")
    if state == "drafted":
        raise RefusedError(f"release {version} awaits signatures; see `covey release keys`")


def _direct(
    fleet: Fleet, connection: Connection, wanted: Mapping[str, tuple[int | None, int | None]]
) -> None:
    """Serial numbers are the fleet's, and are in the vault, so that a robot's never goes back."""
    if not wanted:
        return
    serial = max(memory.counters(fleet).assignment, last_serial(connection)) + 1
    memory.count(fleet, assignment=serial)
    for name, (version, shadow) in wanted.items():
        wrapping_key = certificate_of(connection, name).identity.wrapping_key
        own, beside = (
            bundle.assign(name, wrapping_key, each, _key_file(fleet, each).read_bytes())
            if each
            else None
            for each in (version, shadow)
        )
        stored = own and own.model_copy(update={"shadow": beside}).to_json()
        changes = {"version": version, "assignment": stored, "assignments": serial}
        connection.execute(robots_table.update().filter_by(name=name).values(changes))


def last_serial(connection: Connection) -> int:
    return connection.scalar(select(func.max(robots_table.c.assignments))) or 0


def _productions(connection: Connection) -> list[tuple[int, Selection]]:
    """Narrowest first, and then newest."""
    stages, releases = stages_table, releases_table
    query = select(releases.c.version, releases.c.selection).filter_by(revoked=None).join(stages)
    rows = connection.execute(query.filter_by(stage=Stage.PRODUCTION).order_by(stages.c.id.desc()))
    found = [(row.version, Selection.model_validate(row.selection)) for row in rows]
    return sorted(found, key=lambda pair: pair[1].breadth)


def _key_file(fleet: Fleet, version: int) -> Path:
    return fleet.path / "keys" / f"bundle-{version}.key"
