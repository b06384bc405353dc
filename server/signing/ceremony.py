"""Change what the offline keys say. A change waits as a draft until enough of them have signed.

One draft waits at a time. Only revocations join one that waits, or are joined by another change, so
that nobody signs a stranger's release along with their own.
"""

import base64
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypeAlias

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.signer import CryptoSigner, Key
from sqlalchemy import Connection, select
from tuf.api.metadata import DelegatedRole, Delegations, Metadata, Root, TargetFile, Targets

from covey.compliance.ledger.log import Ledger
from covey.core.errors import InputError, RefusedError
from covey.core.policy.manifest import Manifest
from covey.core.protocol import tls
from covey.core.release_file import bundle
from covey.core.system.files import check, parse, refuse_existing, write_atomically
from covey.server.fleet import Fleet
from covey.server.signing import drafts, keys, repository
from covey.server.signing.drafts import TUF_ROLES, Draft, DraftStatus, Role, SignedRoles
from covey.server.signing.journal import AUTHORITIES
from covey.server.signing.keys import OFFLINE_KEYS, Keyring, Unlocked
from covey.server.signing.repository import ASSIGNMENTS
from covey.server.storage.authority import Authority
from covey.server.storage.tables.releases import drafts as drafts_table
from covey.server.storage.tables.releases import releases as releases_table

ROOT_LIFE, APPROVAL_LIFE = timedelta(days=3650), timedelta(days=365)
_Edit: TypeAlias = Callable[[Root, Targets], object]


def begin(fleet: Fleet, passphrase: str | None) -> None:
    """Make a new fleet's keys, and its first metadata."""
    now, root, targets = fleet.clock.now(), Metadata(Root()), Metadata(Targets())
    root.signed.expires, targets.signed.expires = now + ROOT_LIFE, now + APPROVAL_LIFE
    _new_online_key(fleet, root.signed, targets.signed)
    new_keys = {
        role: keys.generate(fleet.path / OFFLINE_KEYS / f"{name}.key", passphrase)
        for name, role in (("root", "root"), ("release", "targets"))
    }
    for role, key in new_keys.items():
        root.signed.add_key(keys.public_half(key), role)
    root.sign(CryptoSigner(new_keys["root"]))
    targets.sign(CryptoSigner(new_keys["targets"]))
    with fleet.transaction() as ledger:
        repository.publish(fleet, ledger.connection, SignedRoles.of(root, targets))


def pending(connection: Connection) -> Draft | None:
    stored = connection.scalar(select(drafts_table.c.json))
    return None if stored is None else parse(Draft, stored, "the change that awaits signatures")


def unlock(
    fleet: Fleet, ring: Keyring | None, *roles: Role, also: Collection[str] = ()
) -> Unlocked:
    """Before a transaction. By default the keys are those in the fleet directory."""
    ring = ring or Keyring.of(fleet.path)
    with fleet.reading() as connection:
        root = repository.published(connection).root.signed
    wanted = {keyid for role in roles for keyid in root.roles[TUF_ROLES[role]].keyids}
    if not (unlocked := ring.unlock({*wanted, *also})) and ring.places:
        raise InputError(
            f"{ring.places[0]}: no {' or '.join(roles)} key of this fleet is there; "
            "name one with --keys, or give --draft to have it signed elsewhere"
        )
    return unlocked


def approve(
    fleet: Fleet, ledger: Ledger, manifest: Manifest, sealed: bytes, unlocked: Unlocked
) -> DraftStatus:
    target = TargetFile.from_data(bundle.bundle_target(manifest.version), sealed, ["sha256"])
    shown = {"hardware", "policy_sha256", "overridden", "shadow_only"}  # to signers and robots
    target.unrecognized_fields["custom"] = manifest.model_dump(mode="json", include=shown)

    def edit(_: Root, targets: Targets) -> None:
        targets.targets[target.path] = target

    return _propose(fleet, ledger, edit, unlocked)


def draft_revocation(fleet: Fleet, ledger: Ledger, versions: Collection[int]) -> None:
    """Draft their revocation, unless it is signed or drafted already."""
    waiting = pending(ledger.connection)
    known = (waiting.new if waiting else repository.published(ledger.connection)).revoked

    def edit(_: Root, targets: Targets) -> None:
        targets.unrecognized_fields[bundle.REVOKED] = sorted({*known, *versions})
        for version in versions:
            targets.targets.pop(bundle.bundle_target(version), None)

    if not known.issuperset(versions):
        _propose(fleet, ledger, edit, {})


def renew(fleet: Fleet, *, root: bool = False, ring: Keyring | None = None) -> DraftStatus:
    """Sign the approvals, or the root, again with a later expiry."""
    unlocked = unlock(fleet, ring, "root" if root else "release")

    def edit(roots: Root, targets: Targets) -> None:
        (roots if root else targets).version += 1

    return _change(fleet, edit, unlocked)


def rotate(
    fleet: Fleet,
    role: Role,
    new_keys: Sequence[Path] = (),
    threshold: int | None = None,
    ring: Keyring | None = None,
) -> DraftStatus:
    """From now on the role has exactly these keys. The online key is made here."""
    listed = {key.keyid: key for key in map(keys.public_key, new_keys)}
    if role == "online" and (listed or threshold):
        raise InputError("the server makes its online key; leave out --trust and --threshold")
    if role != "online" and not listed:
        raise InputError("name each key to trust with --trust; `covey release keygen` makes one")
    if threshold is None and len(listed) > 1:
        raise InputError(f"say with --threshold how many of the {len(listed)} keys must sign")
    if threshold is not None and not 1 <= threshold <= len(listed):
        raise InputError(f"--threshold must be from 1 to the {len(listed)} different keys")
    signing: tuple[Role, ...] = ("root", "release") if role == "online" else ("root",)
    unlocked = unlock(fleet, ring, *signing, also=listed)

    def edit(root: Root, targets: Targets) -> None:
        if role == "online":
            _new_online_key(fleet, root, targets)
        else:
            _trust(root, TUF_ROLES[role], listed.values(), threshold or 1)
        root.version += 1
        if role != "root":
            targets.version += 1

    return _change(fleet, edit, unlocked)


def rotate_authority(fleet: Fleet, ring: Keyring | None = None) -> DraftStatus:
    """Make a new certificate authority, and name it in the root, from which robots learn of it."""
    unlocked, folder = unlock(fleet, ring, "root"), fleet.path / "keys"

    def edit(root: Root, _: Targets) -> None:
        authority = Authority.create(folder)
        fleet.journal.record(AUTHORITIES, str(authority.number), authority)
        certificate = Authority(folder, authority.number).certificate
        root.unrecognized_fields[tls.ROOT_FIELD] = base64.b64encode(certificate).decode()

    return _change(fleet, edit, unlocked)


def sign(fleet: Fleet, draft: Draft, ring: Keyring | None = None) -> DraftStatus:
    """Add signatures to the draft that the signer was shown."""
    unlocked = drafts.unlock_for(draft, ring or Keyring.of(fleet.path))
    return submit(fleet, drafts.sign(draft, unlocked))


def submit(fleet: Fleet, copy: Draft) -> DraftStatus:
    with fleet.transaction() as ledger:
        return _publish_or_keep(fleet, ledger, drafts.merge(required(ledger.connection), copy))


def export_draft(fleet: Fleet, out: Path) -> DraftStatus:
    refuse_existing(out)
    draft = read_pending(fleet)
    write_atomically(out, draft.to_json())
    return drafts.status_of(draft)


def read_pending(fleet: Fleet) -> Draft:
    with fleet.reading() as connection:
        return required(connection)


def discard_pending(fleet: Fleet) -> DraftStatus:
    with fleet.transaction() as ledger:
        return discard(fleet, ledger)


def discard(fleet: Fleet, ledger: Ledger) -> DraftStatus:
    """A release that was only drafted goes with it. Revocations are drafted again."""
    connection, draft = ledger.connection, required(ledger.connection)
    published = repository.published(connection)  # after a restore, later than the draft
    drafted = draft.new.targets.signed.targets.keys() - published.targets.signed.targets.keys()
    versions = set(connection.scalars(select(releases_table.c.version))) - published.revoked
    dropped = [version for version in versions if bundle.bundle_target(version) in drafted]
    connection.execute(releases_table.delete().where(releases_table.c.version.in_(dropped)))
    connection.execute(drafts_table.delete())
    status = drafts.status_of(draft)
    ledger.append("release.draft_discarded", changes=status.changes)
    draft_revocation(fleet, ledger, draft.new.revoked)
    return status


def required(connection: Connection) -> Draft:
    if (draft := pending(connection)) is None:
        raise InputError("no change awaits signatures")
    return draft


def only_revokes(draft: Draft) -> bool:
    """Whether the draft does nothing but revoke releases, or renew the approvals."""
    old, new = draft.old.targets.signed, draft.new.targets.signed
    return (
        draft.new.root_json == draft.old.root_json
        and new.delegations == old.delegations
        and all(old.targets.get(path) == target for path, target in new.targets.items())
    )


def require_no_other_draft(connection: Connection) -> None:
    if (draft := pending(connection)) and not only_revokes(draft):
        raise RefusedError(
            "another change awaits signatures; finish it with `covey release sign`, "
            "or drop it with `covey release discard`"
        )


def _change(fleet: Fleet, edit: _Edit, unlocked: Unlocked) -> DraftStatus:
    with fleet.transaction() as ledger:
        require_no_other_draft(ledger.connection)
        return _propose(fleet, ledger, edit, unlocked)


def _propose(fleet: Fleet, ledger: Ledger, edit: _Edit, unlocked: Unlocked) -> DraftStatus:
    old, waiting = repository.published(ledger.connection), pending(ledger.connection)
    start = waiting.new if waiting else old
    root, targets = start.root, start.targets
    edit(root.signed, targets.signed)
    for role, before, published, life in (
        (root, start.root, old.root, ROOT_LIFE),
        (targets, start.targets, old.targets, APPROVAL_LIFE),
    ):
        if role.signed != before.signed:
            role.signed.version = published.signed.version + 1
            role.signed.expires = fleet.clock.now() + life
            role.signatures.clear()
    fields = {"fleet": fleet.settings.name, "old": old, "new": SignedRoles.of(root, targets)}
    return _publish_or_keep(
        fleet, ledger, drafts.sign(check(Draft, fields, "the repository"), unlocked)
    )


def _publish_or_keep(fleet: Fleet, ledger: Ledger, draft: Draft) -> DraftStatus:
    connection, status, new = ledger.connection, drafts.status_of(draft), draft.new
    connection.execute(drafts_table.delete())
    signers = set(new.root.signatures if new.root_json != draft.old.root_json else ())
    if new.targets_json != draft.old.targets_json:
        signers |= new.targets.signatures.keys()
    kind = "release.change_drafted" if status.missing else "release.change_published"
    ledger.append(kind, changes=status.changes, keys=sorted(signers))
    if status.missing:
        connection.execute(drafts_table.insert(), {"json": draft.model_dump_json()})
    else:
        repository.publish(fleet, connection, new)
    return status


def _new_online_key(fleet: Fleet, root: Root, targets: Targets) -> None:
    secret = Ed25519PrivateKey.generate()
    repository.keep_online_key(fleet, secret)
    key = keys.public_half(secret)
    for name in "snapshot", "timestamp":
        _trust(root, name, [key], 1)
    role = DelegatedRole(ASSIGNMENTS, [key.keyid], 1, True, [f"{ASSIGNMENTS}/*"])
    targets.delegations = Delegations({key.keyid: key}, {ASSIGNMENTS: role})


def _trust(root: Root, role: str, trusted: Collection[Key], threshold: int) -> None:
    for keyid in list(root.roles[role].keyids):
        root.revoke_key(keyid, role)
    for key in trusted:
        root.add_key(key, role)
    root.roles[role].threshold = threshold
