"""A change to the TUF metadata, while it gathers signatures. It needs no fleet, and can travel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pydantic import model_validator
from securesystemslib.signer import CryptoSigner
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, Root, Targets, VerificationResult

from covey.core.errors import InputError, RefusedError, see
from covey.core.protocol import tls
from covey.core.release_file import fingerprint, require_pinned
from covey.core.release_file.bundle import REVOKED
from covey.core.system.files import InputFile, parse, write_atomically
from covey.core.values import Value, sha256
from covey.server.signing.keys import Keyring, Unlocked, has_correct_id

Role: TypeAlias = Literal["root", "release", "online"]
TUF_ROLES: dict[Role, str] = {"root": "root", "release": "targets", "online": "timestamp"}
MAX_BYTES = 2**24
_PURPOSES = {
    "root": "the root",
    "targets": "releases",
    "snapshot": "snapshots",
    "timestamp": "timestamps",
}


class SignedRoles(Value):
    """The two roles of the offline keys, as JSON."""

    root_json: str
    targets_json: str

    @classmethod
    def of(cls, root: Metadata[Root], targets: Metadata[Targets]) -> Self:
        return cls(root_json=root.to_bytes().decode(), targets_json=targets.to_bytes().decode())

    @property
    def root(self) -> Metadata[Root]:
        return Metadata[Root].from_bytes(self.root_json.encode())

    @property
    def targets(self) -> Metadata[Targets]:
        return Metadata[Targets].from_bytes(self.targets_json.encode())

    @property
    def revoked(self) -> set[int]:
        return set(self.targets.signed.unrecognized_fields.get(REVOKED, ()))


class Draft(Value):
    format: Literal[1] = 1
    fleet: str
    old: SignedRoles
    new: SignedRoles

    @model_validator(mode="after")
    def _builds_on_what_was_signed(self) -> Self:
        """Or a signer would be shown only part of the change."""
        try:
            root, targets = self.old.root, self.old.targets
            root.signed.verify_delegate("targets", targets.signed_bytes, targets.signatures)
            delegations = self.new.targets.signed.delegations
            keys = [*self.new.root.signed.keys.values()]
            keys += delegations.keys.values() if delegations else ()
            if not all(map(has_correct_id, keys)):
                raise ValueError("it lists a key under another key's id")
            status_of(self)
        except (RepositoryError, AttributeError, TypeError) as error:
            raise ValueError(f"its metadata does not verify ({error})") from None
        return self


class DraftStatus(Value):
    """With nothing missing, the change is in force, or is ready to be submitted."""

    changes: tuple[str, ...]
    missing: tuple[str, ...]


@dataclass(frozen=True)
class _Need:
    name: str
    metadata: Metadata[Any]
    result: VerificationResult


def status_of(draft: Draft) -> DraftStatus:
    missing = (
        f"{need.result.missing} more of the {need.name} keys {_listed(need.result.unsigned)}"
        for need in _needs(draft, draft.new.root, draft.new.targets)
        if need.result.missing
    )
    return DraftStatus(changes=tuple(_changes(draft)), missing=tuple(missing))


def awaited(draft: Draft) -> set[str]:
    """The keys whose signature would count."""
    needs = _needs(draft, draft.new.root, draft.new.targets)
    return {key for need in needs if need.result.missing for key in need.result.unsigned}


def sign(draft: Draft, keys: Unlocked) -> Draft:
    root, targets = draft.new.root, draft.new.targets
    for need in _needs(draft, root, targets):
        for keyid in need.result.unsigned.keys() & keys.keys():
            need.metadata.sign(CryptoSigner(keys[keyid]), append=True)
    return draft.model_copy(update={"new": SignedRoles.of(root, targets)})


def merge(draft: Draft, copy: Draft) -> Draft:
    """Take the good signatures of a copy that was signed elsewhere."""
    root, targets = draft.new.root, draft.new.targets
    theirs = copy.new.root, copy.new.targets
    if (root.signed, targets.signed) != tuple(metadata.signed for metadata in theirs):
        raise RefusedError("it is not the change that waits now", see("release draft"))
    for mine, need in zip(_needs(draft, root, targets), _needs(draft, *theirs), strict=True):
        mine.metadata.signatures |= {
            key: need.metadata.signatures[key] for key in need.result.signed
        }
    return draft.model_copy(update={"new": SignedRoles.of(root, targets)})


def unlock_for(draft: Draft, keys: Keyring) -> Unlocked:
    if not (unlocked := keys.unlock(awaited(draft))):
        missing = "; ".join(status_of(draft).missing) or "no more signatures"
        raise InputError(f"the change needs {missing}, and no such key is here; see --keys")
    return unlocked


def read(path: InputFile) -> Draft:
    with path.open("rb") as file:
        return parse(Draft, file.read(MAX_BYTES), path)


def require_root(draft: Draft, pin: str) -> None:
    require_pinned(pin, [fingerprint(draft.old.root_json.encode())])


def sign_file(path: Path, draft: Draft, keys: Keyring) -> DraftStatus:
    """`draft` is what was read from the file, and shown to the signer."""
    signed = sign(draft, unlock_for(draft, keys))
    write_atomically(path, signed.to_json())
    return status_of(signed)


def short(keyid: str) -> str:
    return keyid[:16]


def _listed(keyids: Iterable[str]) -> str:
    return ", ".join(sorted(map(short, keyids)))


def _needs(draft: Draft, root: Metadata[Root], targets: Metadata[Targets]) -> Iterator[_Need]:
    def need(name: str, delegator: Root, role: Metadata[Any]) -> _Need:
        arguments = role.signed.type, role.signed_bytes, role.signatures
        return _Need(name, role, delegator.get_verification_result(*arguments))

    if root.signed != (old := draft.old.root.signed):
        yield need("root", old, root)
        if root.signed.roles["root"] != old.roles["root"]:
            yield need("new root", root.signed, root)
    if targets.signed != draft.old.targets.signed:
        yield need("release", root.signed, targets)


def _changes(draft: Draft) -> Iterator[str]:
    old_root, root = draft.old.root.signed, draft.new.root.signed
    for name, role in root.roles.items():
        if role != old_root.roles[name]:
            yield f"trust {role.threshold} of {_listed(role.keyids)} for {_PURPOSES[name]}"
    if (named := tls.authority_in(draft.new.root_json)) != tls.authority_in(draft.old.root_json):
        which = f"{tls.authority_number(named)} ({short(sha256(named))})" if named else "1"
        yield f"trust certificate authority {which} for connections"
    if root.expires != old_root.expires:
        yield f"keep the root until {root.expires:%F}"
    before, targets = draft.old.targets.signed, draft.new.targets.signed
    for path, target in targets.targets.items():
        if target != before.targets.get(path):
            facts = "; ".join(f"{key} {value}" for key, value in (target.custom or {}).items())
            yield f"approve {path}: {facts}"
    yield from (f"withdraw {path}" for path in before.targets if path not in targets.targets)
    for version in sorted(draft.new.revoked - draft.old.revoked):
        yield f"revoke release {version}"
    for version in sorted(draft.old.revoked - draft.new.revoked):
        yield f"restore release {version}"
    if targets.delegations != before.delegations and (delegations := targets.delegations):
        for entry in (delegations.roles or {}).values():
            yield f"trust {_listed(entry.keyids)} for {', '.join(entry.paths or ['every file'])}"
    if targets.expires != before.expires:
        yield f"keep approvals until {targets.expires:%F}"
