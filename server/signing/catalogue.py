"""Which releases there are, and whether each is signed, drafted or revoked."""

from typing import Literal, TypeAlias

from sqlalchemy import Connection, select

from covey.core.errors import InputError, RefusedError, see
from covey.core.policy.manifest import Manifest
from covey.core.release_file import bundle
from covey.server.robots.selection import Selection
from covey.server.signing import repository
from covey.server.storage.tables.releases import releases

State: TypeAlias = Literal["signed", "drafted", "revoked"]


def manifest_of(connection: Connection, version: int) -> Manifest:
    stored = connection.scalar(select(releases.c.manifest).filter_by(version=version))
    if stored is None:
        raise InputError(f"there is no release {version}", see("release list"))
    return Manifest.model_validate(stored)


def listed(connection: Connection) -> list[Manifest]:
    query = select(releases.c.manifest).order_by(releases.c.version)
    return [Manifest.model_validate(document) for document in connection.scalars(query)]


def of_policy(connection: Connection, sha256: str | None) -> Manifest | None:
    """The newest that may control a robot, or else the newest."""
    matching = [manifest for manifest in listed(connection) if manifest.policy_sha256 == sha256]
    return max(
        matching, key=lambda manifest: (not manifest.shadow_only, manifest.version), default=None
    )


def usable(connection: Connection, sha256: str | None) -> Manifest | None:
    """The release that lets this policy control a robot."""
    manifest = of_policy(connection, sha256)
    serves = manifest and manifest.version not in revoked(connection) and not manifest.shadow_only
    return manifest if serves else None


def selection_of(connection: Connection, version: int) -> Selection:
    query = select(releases.c.selection).filter_by(version=version)
    return Selection.model_validate(connection.scalar(query))


def protocols(connection: Connection) -> dict[int, int]:
    """For each release, the oldest protocol whose robots can run it."""
    rows = connection.execute(select(releases.c.version, releases.c.protocol))
    return {row.version: row.protocol for row in rows}


def revoked(connection: Connection) -> dict[int, str]:
    """With the reason for each."""
    rows = connection.execute(select(releases.c.version, releases.c.revoked))
    return {version: reason for version, reason in rows if reason is not None}


def states(connection: Connection) -> dict[int, State]:
    approved = repository.published(connection).targets.signed.targets
    by_version: dict[int, State] = {
        version: "signed" if bundle.bundle_target(version) in approved else "drafted"
        for version in connection.scalars(select(releases.c.version))
    }
    return by_version | dict.fromkeys(revoked(connection), "revoked")


def require_approved(connection: Connection, version: int) -> None:
    if (state := states(connection).get(version)) is None:
        raise InputError(f"there is no release {version}", see("release list"))
    if state == "revoked":
        raise RefusedError(f"release {version} is revoked")
    if state == "drafted":
        raise RefusedError(f"release {version} awaits signatures", see("release keys"))
