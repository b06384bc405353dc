"""The TUF repository that robots update from.

As in Uptane, the release key says which bundles are approved, and the online key says only which of
them each robot should run. A rollback is a newer assignment of an older release.
"""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from securesystemslib.signer import CryptoSigner
from tuf.api.metadata import (
    DelegatedRole,
    Delegations,
    Metadata,
    MetaFile,
    Root,
    Snapshot,
    TargetFile,
    Targets,
    Timestamp,
)
from tuf.repository import Repository

from covey.core.bundle import Manifest, bundle_target
from covey.core.files import write_atomically
from covey.server.fleet import Fleet, KeyName

ASSIGNMENTS = "assignments"
_ROLES: dict[str, tuple[KeyName, timedelta]] = {
    "root": ("root", timedelta(days=3650)),
    "targets": ("release", timedelta(days=365)),
    ASSIGNMENTS: ("online", timedelta(days=14)),
    "snapshot": ("online", timedelta(days=14)),
    "timestamp": ("online", timedelta(days=14)),
}
_RENEW_WITHIN = timedelta(days=7)


class Releases(Repository):
    """Call it inside a fleet's transaction, which keeps other writers out."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self.folder = fleet, fleet.path / "repository"

    def pinned_root(self) -> bytes:
        if not (first := self.folder / "metadata" / "1.root.json").exists():
            self._create()
        return first.read_bytes()

    def add_bundle(self, bundle: bytes, manifest: Manifest) -> None:
        """The manifest goes in as text, because TUF's canonical JSON has no fractions."""
        self.pinned_root()
        path = bundle_target(manifest.version)
        with self.edit_targets() as targets:
            targets.targets[path] = self._store(path, bundle)
            targets.targets[path].unrecognized_fields["custom"] = {
                "manifest": manifest.model_dump_json()
            }
        self._publish()

    def add_assignments(self, files: Mapping[str, bytes]) -> None:
        with self.edit_targets(ASSIGNMENTS) as targets:
            targets.targets.update({path: self._store(path, data) for path, data in files.items()})
        self._publish()

    def renew(self) -> None:
        """Sign the online roles again before they expire."""
        if self.open(ASSIGNMENTS).signed.is_expired(self._fleet.clock.now() + _RENEW_WITHIN):
            self.add_assignments({})

    def bundle(self, version: int) -> bytes:
        return self._file(self.targets().targets[bundle_target(version)]).read_bytes()

    @property
    def targets_infos(self) -> dict[str, MetaFile]:
        return {f"{role}.json": MetaFile(self._version(role)) for role in ("targets", ASSIGNMENTS)}

    @property
    def snapshot_info(self) -> MetaFile:
        return MetaFile(self._version("snapshot"))

    def open(self, role: str) -> Metadata[Any]:
        if (path := self._path(role, self._version(role))).exists():
            return Metadata.from_file(str(path))
        kinds: dict[str, Any] = {"root": Root, "snapshot": Snapshot, "timestamp": Timestamp}
        metadata: Metadata[Any] = Metadata(kinds.get(role, Targets)())
        metadata.signed.version = 0
        return metadata

    def close(self, role: str, md: Metadata[Any]) -> None:
        key, lifetime = _ROLES[role]
        md.signed.version += 1
        md.signed.expires = self._fleet.clock.now() + lifetime
        md.sign(self._signer(key))
        write_atomically(self._path(role, md.signed.version), md.to_bytes())

    def _create(self) -> None:
        online = self._signer("online").public_key
        with self.edit_targets() as targets:
            role = DelegatedRole(ASSIGNMENTS, [online.keyid], 1, True, [f"{ASSIGNMENTS}/*"])
            targets.delegations = Delegations({online.keyid: online}, {ASSIGNMENTS: role})
        self.add_assignments({})
        with self.edit_root() as root:
            for name in root.roles:
                root.add_key(self._signer(_ROLES[name][0]).public_key, name)

    def _publish(self) -> None:
        self.do_snapshot(force=True)
        self.do_timestamp(force=True)

    def _store(self, path: str, data: bytes) -> TargetFile:
        target = TargetFile.from_data(path, data, ["sha256"])
        write_atomically(self._file(target), data)
        return target

    def _file(self, target: TargetFile) -> Path:
        return self.folder / "targets" / target.get_prefixed_paths()[0]

    def _signer(self, key: KeyName) -> CryptoSigner:
        return CryptoSigner(self._fleet.key(key))

    def _version(self, role: str) -> int:
        names = (path.name for path in (self.folder / "metadata").glob(f"*.{role}.json"))
        return max((int(name.partition(".")[0]) for name in names), default=0)

    def _path(self, role: str, version: int) -> Path:
        name = "timestamp.json" if role == "timestamp" else f"{version}.{role}.json"
        return self.folder / "metadata" / name
