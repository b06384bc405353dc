"""The TUF repository that robots update from.

As in Uptane, the release keys say which bundles are approved, and the online key says only which of
them a robot should run. A rollback is a newer assignment of an older release. The online roles are
signed afresh for each robot, so none learns of another, and none can go stale on the server.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, time
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.signer import CryptoSigner
from sqlalchemy import Connection, func, select
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, TargetFile, Targets, Timestamp

from covey.core.errors import InputError
from covey.core.protocol.gateway import CHUNK_BYTES
from covey.core.release_file.bundle import ONLINE_LIFE, assignment_target
from covey.core.system.files import write_atomically
from covey.server.fleet import Fleet
from covey.server.signing.drafts import SignedRoles, short
from covey.server.signing.journal import LATEST, PUBLISHED, Published
from covey.server.signing.keys import public_half
from covey.server.storage.tables.releases import signed_roles
from covey.server.storage.tables.robots import robots

ASSIGNMENTS = "assignments"
_SIGNED = re.compile(r"metadata/([0-9]{1,9})\.(root|targets)\.json")
_BUNDLE = re.compile(r"targets/releases/[0-9a-f]{64}\.([0-9]{1,9})\.bundle")


def published(connection: Connection) -> SignedRoles:
    root, targets = _latest(connection, "root"), _latest(connection, "targets")
    return SignedRoles(root_json=root, targets_json=targets)


def roots(connection: Connection) -> list[str]:
    query = select(signed_roles.c.json).filter_by(role="root").order_by(signed_roles.c.version)
    return list(connection.scalars(query))


def pinned_root(connection: Connection) -> bytes:
    """What a robot that enrols now starts from."""
    return _latest(connection, "root").encode()


def publish(fleet: Fleet, connection: Connection, signed: SignedRoles) -> None:
    known = roots(connection)
    chain = (*known[: signed.root.signed.version - 1], signed.root_json)
    secret = online_key(fleet, signed.root.signed).private_bytes_raw()
    latest = Published(roots=chain, targets=signed.targets_json, online_key=secret)
    fleet.journal.record(PUBLISHED, LATEST, latest)
    put(connection, latest)


def put(connection: Connection, latest: Published) -> None:
    version = Metadata.from_bytes(latest.targets.encode()).signed.version
    rows = [("root", number, root) for number, root in enumerate(latest.roots, 1)]
    connection.execute(signed_roles.delete())
    connection.execute(signed_roles.insert().values([*rows, ("targets", version, latest.targets)]))


def bundle_file(fleet: Fleet, version: int) -> Path:
    return fleet.path / "repository" / f"{version}.bundle"


def online_key(fleet: Fleet, root: Root) -> Ed25519PrivateKey:
    path = online_key_file(fleet, root.roles["timestamp"].keyids[0])
    if not path.exists() or len(secret := path.read_bytes()) != 32:
        raise InputError(f"{path}: missing or damaged; run `covey release rotate online`")
    return Ed25519PrivateKey.from_private_bytes(secret)


def keep_online_key(fleet: Fleet, key: Ed25519PrivateKey) -> None:
    path = online_key_file(fleet, public_half(key).keyid)
    write_atomically(path, key.private_bytes_raw(), private=True)


def online_key_file(fleet: Fleet, keyid: str) -> Path:
    return fleet.path / "keys" / f"online-{short(keyid)}.key"


def serial_of(connection: Connection, robot: str) -> int:
    """It grows whenever there is something new for the robot to fetch."""
    serial = connection.scalar(select(robots.c.assignments).filter_by(name=robot))
    return sum(_versions(connection).values()) + int(serial or 0)


def download(
    fleet: Fleet, connection: Connection, robot: str, path: str, offset: int
) -> bytes | None:
    if match := _BUNDLE.fullmatch(path):
        if not (stored := bundle_file(fleet, int(match[1]))).is_file():
            return None
        with stored.open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)
    if match := _SIGNED.fullmatch(path):
        query = select(signed_roles.c.json).filter_by(role=match[2], version=int(match[1]))
        text = connection.scalar(query)
        data = text.encode() if text else None
    else:
        own = connection.scalar(select(robots.c.assignment).filter_by(name=robot))
        files = {assignment_target(robot): own} if own else {}
        data = online_roles(fleet, connection, files, serial_of(connection, robot)).get(path)
    return data and data[offset : offset + CHUNK_BYTES]


def online_roles(
    fleet: Fleet, connection: Connection, files: Mapping[str, bytes], number: int
) -> dict[str, bytes]:
    """One robot's online roles and their targets, by path. `number` is from `serial_of`."""
    today, approved = fleet.clock.now().date(), _versions(connection)["targets"]
    version = today.toordinal() + number  # each of them only grows
    expires = datetime.combine(today, time(tzinfo=UTC)) + ONLINE_LIFE
    targets = {path: TargetFile.from_data(path, data, ["sha256"]) for path, data in files.items()}
    listed = {"targets.json": MetaFile(approved), f"{ASSIGNMENTS}.json": MetaFile(version)}
    roles: dict[str, Any] = {
        f"{version}.{ASSIGNMENTS}": Targets(version, None, expires, targets),
        f"{version}.snapshot": Snapshot(version, None, expires, listed),
        "timestamp": Timestamp(version, None, expires, MetaFile(version)),
    }
    root = Metadata[Root].from_bytes(pinned_root(connection)).signed
    signer, served = CryptoSigner(online_key(fleet, root)), {}
    for name, role in roles.items():
        metadata = Metadata(role)
        metadata.sign(signer)
        served[f"metadata/{name}.json"] = metadata.to_bytes()
    return served | {
        f"targets/{target.get_prefixed_paths()[0]}": files[path] for path, target in targets.items()
    }


def _latest(connection: Connection, role: str) -> str:
    query = select(signed_roles.c.json).filter_by(role=role).order_by(signed_roles.c.version.desc())
    return str(connection.scalars(query.limit(1)).one())


def _versions(connection: Connection) -> dict[str, int]:
    query = select(signed_roles.c.role, func.max(signed_roles.c.version)).group_by("role")
    return {row[0]: row[1] for row in connection.execute(query)}
