"""The TUF repository that robots update from.

As in Uptane, the release key says which bundles are approved, and the online key says only which of
them a robot should run. A rollback is a newer assignment of an older release. The online roles are
signed afresh for each robot, so none learns of another, and none can go stale on the server.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.signer import CryptoSigner
from tuf.api.metadata import (
    DelegatedRole,
    Delegations,
    Metadata,
    MetaFile,
    Root,
    Signed,
    Snapshot,
    TargetFile,
    Targets,
    Timestamp,
)

from covey.core.bundle import Manifest, bundle_target
from covey.core.errors import InputError
from covey.core.files import write_atomically
from covey.server.fleet import Fleet, KeyName

ASSIGNMENTS = "assignments"
_KEYS: dict[str, KeyName] = {
    "root": "root",
    "targets": "release",
    "snapshot": "online",
    "timestamp": "online",
}
_ROOT_LIFE, _APPROVAL_LIFE, _ONLINE_LIFE = (timedelta(days=each) for each in (3650, 365, 14))
_STORED = re.compile(
    r"metadata/[0-9]{1,12}\.(root|targets)\.json|targets/releases/[0-9a-f]{64}\.[0-9]{1,12}\.bundle"
)


class Approvals:
    """What the offline keys signed. Write inside a transaction, which keeps other writers out."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._folder = fleet, fleet.path / "repository"

    def pinned_root(self) -> bytes:
        return self._path("root", 1).read_bytes()

    def add_bundle(self, bundle: bytes, manifest: Manifest) -> None:
        """The manifest goes in as text, because TUF's canonical JSON has no fractions."""
        if not self._path("root", 1).exists():
            self._create()
        self.release_key()
        targets, path = self.targets(), bundle_target(manifest.version)
        targets.targets[path] = target = TargetFile.from_data(path, bundle, ["sha256"])
        target.unrecognized_fields["custom"] = {"manifest": manifest.model_dump_json()}
        targets.version += 1
        write_atomically(self._file(target), bundle)
        self._write(targets, _APPROVAL_LIFE)

    def release_key(self) -> Ed25519PrivateKey:
        key, root = self._fleet.key("release"), Metadata[Root].from_bytes(self.pinned_root()).signed
        if CryptoSigner(key).public_key.keyid not in root.roles["targets"].keyids:
            raise InputError("release.key is not this fleet's; name its own folder with --keys")
        return key

    def bundle(self, version: int) -> bytes:
        return self._file(self.targets().targets[bundle_target(version)]).read_bytes()

    def stored(self, path: str) -> Path | None:
        file = self._folder / path
        return file if _STORED.fullmatch(path) and file.is_file() else None

    def targets(self) -> Targets:
        return Metadata[Targets].from_file(str(self._path("targets", self.version))).signed

    @property
    def version(self) -> int:
        names = (path.name for path in (self._folder / "metadata").glob("*.targets.json"))
        return max(int(name.partition(".")[0]) for name in names)

    def _create(self) -> None:
        online, root = CryptoSigner(self._fleet.key("online")).public_key, Root()
        role = DelegatedRole(ASSIGNMENTS, [online.keyid], 1, True, [f"{ASSIGNMENTS}/*"])
        delegations = Delegations({online.keyid: online}, {ASSIGNMENTS: role})
        self._write(Targets(delegations=delegations), _APPROVAL_LIFE)
        for name, key in _KEYS.items():
            root.add_key(CryptoSigner(self._fleet.key(key)).public_key, name)
        self._write(root, _ROOT_LIFE)

    def _write(self, role: Signed, life: timedelta) -> None:
        role.expires = self._fleet.clock.now() + life
        data = _signed(self._fleet, role, _KEYS[role.type])
        write_atomically(self._path(role.type, role.version), data)

    def _file(self, target: TargetFile) -> Path:
        return self._folder / "targets" / target.get_prefixed_paths()[0]

    def _path(self, role: str, version: int) -> Path:
        return self._folder / "metadata" / f"{version}.{role}.json"


def directions(fleet: Fleet, files: Mapping[str, bytes], changes: int) -> dict[str, bytes]:
    """One robot's online roles and their targets, by path. `changes` counts changes to `files`."""
    today, approved = fleet.clock.now().date(), Approvals(fleet).version
    version = today.toordinal() + approved + changes  # each of them only grows
    expires = datetime.combine(today, time(tzinfo=UTC)) + _ONLINE_LIFE
    targets = {path: TargetFile.from_data(path, data, ["sha256"]) for path, data in files.items()}
    listed = {"targets.json": MetaFile(approved), f"{ASSIGNMENTS}.json": MetaFile(version)}
    roles = {
        f"{version}.{ASSIGNMENTS}": Targets(version, None, expires, targets),
        f"{version}.snapshot": Snapshot(version, None, expires, listed),
        "timestamp": Timestamp(version, None, expires, MetaFile(version)),
    }
    metadata = {
        f"metadata/{name}.json": _signed(fleet, role, "online") for name, role in roles.items()
    }
    return metadata | {
        f"targets/{target.get_prefixed_paths()[0]}": files[path] for path, target in targets.items()
    }


def _signed(fleet: Fleet, role: Any, key: KeyName) -> bytes:
    metadata = Metadata(role)
    metadata.sign(CryptoSigner(fleet.key(key)))
    return metadata.to_bytes()
