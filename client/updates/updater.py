"""Fetch the releases that this robot is assigned, verify them with TUF, and give them slots."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path

from tuf.api.exceptions import (
    DownloadError,
    DownloadHTTPError,
    ExpiredMetadataError,
    RepositoryError,
)
from tuf.api.metadata import TargetFile
from tuf.ngclient import FetcherInterface, Updater

from covey.client.directory import RobotDirectory
from covey.client.updates import slot_state
from covey.client.updates.slots import Slots
from covey.core.errors import InputError, RefusedError
from covey.core.policy.manifest import Manifest
from covey.core.protocol.gateway import CHUNK_BYTES, Download
from covey.core.release_file import bundle, compatibility
from covey.core.release_file.bundle import Assignment, SelfTestError
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import make_folder, parse, write_atomically
from covey.core.system.temporary import temporary_folder

REFRESH_EVERY = timedelta(hours=1)  # even if the server, whose word is unsigned, tells of no news
_BASE_URL = "gateway://fleet/"
_LONGEST_LIFE = bundle.ONLINE_LIFE + timedelta(days=1)


class _Fetcher(FetcherInterface):
    def __init__(self, download: Download) -> None:
        self._download = download

    def _fetch(self, url: str) -> Iterator[bytes]:
        """TUF stops reading at the length that it expects."""
        for offset in count(0, CHUNK_BYTES):
            chunk = self._download(url.removeprefix(_BASE_URL), offset)
            if chunk is None:
                raise DownloadHTTPError(f"{url} does not exist", 404)
            yield chunk
            if len(chunk) < CHUNK_BYTES:
                return


class _Client(Updater):
    """python-tuf has no setting for the clock, and does not sync what it writes."""

    def refresh_at(self, now: datetime) -> None:
        self._trusted_set.reference_time = now
        self.refresh()
        if self._trusted_set.timestamp.expires > now + _LONGEST_LIFE:  # nothing would ever expire
            raise RefusedError(f"its clock says {now:%F}, which is before the metadata was signed")

    @property
    def revoked(self) -> list[int]:
        return list(self._trusted_set.targets.unrecognized_fields.get(bundle.REVOKED, ()))

    def read(self, target: TargetFile, most_bytes: int) -> bytes:
        if target.length > most_bytes:
            raise RefusedError(f"{target.path} is larger than {most_bytes:,} bytes")
        with temporary_folder() as folder:
            return Path(self.download_target(target, f"{folder}/target")).read_bytes()

    def _load_snapshot(self) -> None:
        """python-tuf would report a frozen timestamp as a missing snapshot."""
        if self._trusted_set.timestamp.is_expired(self._trusted_set.reference_time):
            raise ExpiredMetadataError("timestamp.json is expired")
        super()._load_snapshot()

    def _persist_file(self, filename: str, data: bytes) -> None:
        write_atomically(Path(filename), data)


def is_due(slots: Slots, directions: int) -> bool:
    with suppress(InputError):  # an update repairs the index
        return slots.index.directions != directions
    return True


def update(
    directory: RobotDirectory, download: Download, now: datetime, directions: int | None = None
) -> None:
    """Whatever fails, the running policy stays, unless the release keys have revoked it."""
    with _refreshed(directory, download, now) as (client, slots):
        _follow(directory, client, slots)
    slots.change(lambda index: index.but(directions=directions))


def take_revocations(directory: RobotDirectory, download: Download, now: datetime) -> None:
    """Drop the releases that the release keys have revoked, and install nothing."""
    with _refreshed(directory, download, now) as (_, slots):
        slots.change(lambda index: index.but(directions=None))  # it follows them when it may


def drop_policies(slots: Slots) -> None:
    """Delete every policy. A robot that has left its fleet would hear of no revocation."""
    slots.repair()
    slots.change(lambda index: slot_state.without(index, index.held).but(directions=None))


@contextmanager
def _refreshed(
    directory: RobotDirectory, download: Download, now: datetime
) -> Iterator[tuple[_Client, Slots]]:
    """Verify the newest metadata, and apply its revocations when the block ends or fails."""
    make_folder(directory.trusted)
    slots, trusted = Slots(directory.policies), str(directory.trusted)
    try:
        client = _Client(
            trusted,
            f"{_BASE_URL}metadata/",
            target_base_url=f"{_BASE_URL}targets/",
            fetcher=_Fetcher(download),
            bootstrap=directory.enrolment.release_root,
        )
        client.refresh_at(now)
        slots.repair()
        try:
            yield client, slots
        finally:
            slots.change(lambda index: slot_state.revoke(index, client.revoked))
    except ExpiredMetadataError as error:
        remedy = (
            "updates are being withheld, unless this robot's clock is wrong or `covey doctor` on "
            "the server finds a fault"
        )
        raise RefusedError(f"the update does not verify: {error} on {now:%F}; {remedy}") from None
    except (RepositoryError, DownloadError, InputError, ValueError) as error:
        raise RefusedError(f"the update does not verify: {error}") from None


def _follow(directory: RobotDirectory, client: _Client, slots: Slots) -> None:
    name = directory.settings.name
    if (target := client.get_targetinfo(bundle.assignment_target(name))) is None:
        return
    given = parse(Assignment, client.read(target, bundle.MAX_ASSIGNMENT_BYTES), target.path)
    if given.robot != name:
        raise RefusedError("the assignment is for another robot")
    wanted = _obtain(directory, client, slots, given)
    if wanted and wanted.shadow_only:
        raise RefusedError(f"release {wanted.version} was signed for shadow running only")

    def take_assignment(index: slot_state.Index) -> slot_state.Index:
        if wanted and not index.gave_up(given.version):  # the controller may have, meanwhile
            return slot_state.assign(index, wanted)
        return slot_state.decline(index, given.version)

    slots.change(take_assignment)
    shadow = given.shadow and _obtain(directory, client, slots, given.shadow)
    slots.change(lambda index: slot_state.with_held_lookalikes(index.but(shadow=shadow)))


def _obtain(
    directory: RobotDirectory, client: _Client, slots: Slots, given: Assignment
) -> Manifest | None:
    """See that its file is on disk. None if the robot has given it up."""
    index, version, hardware = slots.index, given.version, directory.settings.hardware
    if version in (*client.revoked, *index.revoked):
        raise RefusedError(f"release {version} is revoked")
    if (target := client.get_targetinfo(bundle.bundle_target(version))) is None:
        raise RefusedError(f"the release key has not signed release {version}")
    if hardware not in (models := (target.custom or {}).get("hardware", ())):
        raise RefusedError(f"release {version} is for {', '.join(models)}, not {hardware}")
    if index.gave_up(version) or version in index.held:
        return index.held.get(version)
    key = bundle.unwrap(given, directory.wrapping_key)
    data = client.read(target, bundle.MAX_BUNDLE_BYTES)
    manifest = bundle.manifest_in(data)
    if index.active and (fields := manifest.contract.differences(index.active.contract)):
        slots.change(lambda now: slot_state.give_up(now, manifest, "contract"))
        parts = [f"{name} or their gains" if name == "actuators" else name for name in fields]
        raise RefusedError(
            f"release {version} has another contract than the running policy; they differ in "
            f"{', '.join(parts)}"
        )
    try:
        onnx = bundle.self_tested(data, key)
    except SelfTestError:
        if index.active:  # or it would be fetched at every check-in
            slots.change(lambda now: slot_state.give_up(now, manifest, "fault"))
        raise
    if compatibility.is_lookalike(PolicyRuntime(onnx)):
        slots.change(lambda now: now.but(lookalikes=(*now.lookalikes, version)))
    slots.store(manifest, onnx)
    return manifest
