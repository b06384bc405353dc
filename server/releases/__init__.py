"""Make a validated policy a release, export it, or revoke it.

Start with `create`. `assignments` says which release each robot should run.
"""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Connection

from covey.core import release_file
from covey.core.errors import InputError, RefusedError
from covey.core.policy.manifest import Manifest
from covey.core.release_file import VerifiedRelease, bundle, compatibility
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import check, refuse_existing, remove, write_atomically
from covey.server import lineage
from covey.server.fleet import Fleet
from covey.server.public import datasets, ranges
from covey.server.public.lineage import record_use
from covey.server.releases import manifests
from covey.server.releases.assignments import key_file, withdraw
from covey.server.robots.selection import EVERYONE, Selection
from covey.server.signing import ceremony, drafts, repository
from covey.server.signing.catalogue import listed, manifest_of, require_approved, revoked
from covey.server.signing.drafts import DraftStatus
from covey.server.signing.journal import counters, record_counters
from covey.server.signing.keys import DELEGATED, Keyring
from covey.server.signing.keys import write as write_key
from covey.server.staging import record
from covey.server.staging.production import in_production
from covey.server.storage.tables.releases import releases as releases_table
from covey.simulation.evidence.verdicts import Validation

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
    Where the validation certified no range of inputs, the public episodes give one.
    If `keys` do not reach the threshold, the release waits for the others' signatures.
    """
    if len(onnx) > bundle.MAX_POLICY_BYTES:
        raise InputError(f"the policy is larger than {bundle.MAX_POLICY_BYTES:,} bytes")
    if (runtime := PolicyRuntime(onnx)).header.contract != fleet.contract:
        raise RefusedError("the policy's contract is not the fleet's")
    if validation and validation.candidate_sha256 != runtime.sha256:
        validation = None
    override = override and _reason(override)
    unlocked = ceremony.unlock(fleet, keys, "release")
    public = [] if validation and validation.certified else datasets.usable(fleet).train
    with fleet.transaction() as ledger:
        connection = ledger.connection
        parent, earlier = in_production(connection, selection), listed(connection)
        ancestor = _revoked_ancestor(connection, runtime.sha256)
        objection = _objection(validation, parent) if earlier and not shadow_only else None
        if ancestor:
            objection = f"it descends from release {ancestor}, which was revoked"
        if objection and not override:
            raise RefusedError(f"this policy has not passed its gates: {objection}")
        used = max(counters(fleet).release, 0, *(manifest.version for manifest in earlier))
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
        if public:
            fields["certified"] = ranges.input_range(fleet.contract, public)
            record_use(ledger, runtime.sha256, [episode.id for episode in public], "guided")
        manifest, key = check(Manifest, fields, "the release"), os.urandom(32)
        sealed = bundle.seal(manifest, onnx, key)
        ceremony.require_no_other_draft(connection)
        record_counters(fleet, release=manifest.version)
        write_atomically(key_file(fleet, manifest.version), key, private=True)
        write_atomically(repository.bundle_file(fleet, manifest.version), sealed)
        row = {
            "version": manifest.version,
            "manifest": manifest.model_dump(mode="json"),
            "selection": selection.model_dump(),
            "protocol": compatibility.protocol_needed(runtime, manifest.contract),
            "validation": validation and validation.model_dump(mode="json"),
        }
        connection.execute(releases_table.insert(), row)
        waits = ceremony.approve(fleet, ledger, manifest, sealed, unlocked).missing
        facts = manifest.model_dump(mode="json", exclude={"contract", "certified"})
        kind = "release.drafted" if waits else "release.signed"
        ledger.append(kind, **facts, override=override if objection else None)
    return manifest


def policy(fleet: Fleet, version: int) -> bytes:
    with fleet.reading() as connection:
        manifest_of(connection, version)
    sealed = repository.bundle_file(fleet, version).read_bytes()
    return bundle.unseal(sealed, key_file(fleet, version).read_bytes())


def export(fleet: Fleet, version: int, out: Path, *, with_key: bool = False) -> VerifiedRelease:
    """Write a signed release into the new file `out`, and return what verifying that file shows.

    The policy in it stays encrypted unless `with_key` is set. Raises `InputError` if `out` exists
    or there is no such release, and `RefusedError` if it is revoked or awaits signatures.

        export(fleet, 3, Path("3.release")).root
    """
    refuse_existing(out)
    with fleet.transaction() as ledger:
        connection = ledger.connection
        require_approved(connection, version)
        roots, signed = repository.roots(connection), repository.published(connection)
        sealed = repository.bundle_file(fleet, version).read_bytes()
        key = key_file(fleet, version).read_bytes() if with_key else b""
        ledger.append("release.exported", version=version, with_key=with_key)
        data = release_file.pack(roots, signed.targets_json, sealed, key)
        write_atomically(out, data, private=with_key)
    return release_file.verify(out)


def revoke(
    fleet: Fleet,
    versions: Collection[int],
    reason: str,
    *,
    keys: Keyring | None = None,
    stop_robots: bool = False,
    keep_descendants: bool = False,
) -> DraftStatus | None:
    """Revoke releases for good, with a `reason` for the ledger.

    The server takes robots off them at once, and robots bar them once `keys` have signed. Every
    release of the same files goes too, and so do descendants, unless `keep_descendants` is set.
    Returns the change if it still awaits signatures. Raises `RefusedError` if a descendant that
    reached production is not named, or if robots would have no policy and `stop_robots` is not set.

        revoke(fleet, [3], "it trips on stairs", keys=Keyring(Path("/media/keys")))
    """
    reason = _reason(reason)
    with fleet.transaction() as ledger:
        connection, recorded = ledger.connection, counters(fleet)
        for version in versions:
            if not 0 < version <= recorded.release:  # a restore may have lost its row
                manifest_of(connection, version)
        relatives = _relatives(connection, versions, keep_descendants=keep_descendants)
        reasons = dict.fromkeys([*versions, *relatives], reason)
        withdraw(fleet, ledger, reasons)
        if not (stop_robots or in_production(connection)):
            raise RefusedError(
                "no release would be left in production, and robots would have no policy; "
                "roll out another first, or give --stop-robots"
            )
        ledger.append("release.revoked", versions=sorted(reasons), reason=reason)
        record_counters(fleet, revoked=reasons | recorded.revoked)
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
        return drafts.status_of(ceremony.pending(connection) or draft)


def revoked_versions(fleet: Fleet) -> set[int]:
    with fleet.reading() as connection:
        return set(revoked(connection))


def delegate(fleet: Fleet, *, revoke: bool = False, keys: Keyring | None = None) -> None:
    """Give the server one release key, for its schedule and for renewals, or `revoke` that.

    `keys` says where the key is. Raises `InputError` if no release key of this fleet is there.

        delegate(fleet, keys=Keyring(Path("/media/keys")))
    """
    unlocked = [] if revoke else list(ceremony.unlock(fleet, keys, "release").values())
    with fleet.transaction() as ledger:
        ledger.append("release.key_delegated" if unlocked else "release.key_revoked")
        record_counters(fleet, delegated=bool(unlocked))
        if unlocked:
            write_key(fleet.path / DELEGATED, unlocked[0], None)
        else:
            remove(fleet.path / DELEGATED)


def _relatives(
    connection: Connection, versions: Collection[int], *, keep_descendants: bool
) -> set[int]:
    """The releases that must go with these, and are not revoked yet."""
    every_release, already = listed(connection), revoked(connection)
    files = {release.policy_sha256 for release in every_release if release.version in versions}
    unrevoked = [release for release in every_release if release.version not in already]
    same_file = {release.version for release in unrevoked if release.policy_sha256 in files}
    if keep_descendants:
        return same_file
    descendants = {
        release.version
        for release in unrevoked
        if release.version not in same_file
        and files.intersection(lineage.of(connection, release.policy_sha256).policies)
    }
    if serving := sorted(descendants & record.live_versions(connection)):
        raise RefusedError(
            "nothing was revoked, because these releases descend from it and have reached "
            f"production: {', '.join(map(str, serving))}; name them too, or give --keep-descendants"
        )
    return same_file | descendants


def _revoked_ancestor(connection: Connection, policy_sha256: str) -> int | None:
    """A policy's nearest released ancestor, if that was revoked. Refuses a revoked file."""
    every_release, reasons = listed(connection), revoked(connection)
    for policy in lineage.of(connection, policy_sha256).policies:
        versions = {release.version for release in every_release if release.policy_sha256 == policy}
        version = min(versions & reasons.keys(), default=None)
        if version and policy == policy_sha256:
            raise RefusedError(f"this file was revoked for good, as release {version}")
        if versions:
            return version
    return None


def _objection(validation: Validation | None, parent: Manifest | None) -> str | None:
    if validation is None:
        return "this very file has not been validated; run `covey validate`, or give --override"
    if not validation.passed:
        return f"it failed {', '.join(validation.failed) or 'to meet any'}"
    if parent is None or validation.current_sha256 != parent.policy_sha256:
        return "it was not compared with the one in production; validate it again"
    return None


def _reason(text: str) -> str:
    if not 0 < len(reason := " ".join(text.split())) <= _REASON_CHARACTERS:
        raise InputError(f"give a reason of 1 to {_REASON_CHARACTERS} characters")
    return reason.encode(errors="replace").decode()
