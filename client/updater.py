"""Fetch the release that this robot is assigned, verify it with TUF, and install it."""

import tempfile
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from pathlib import Path

import numpy as np
from tuf.api.exceptions import DownloadError, DownloadHTTPError, RepositoryError
from tuf.api.metadata import TargetFile
from tuf.ngclient import FetcherInterface, Updater

from covey.client.directory import RobotDirectory
from covey.client.slots import Slots
from covey.core import bundle
from covey.core.bundle import Assignment, Manifest
from covey.core.errors import InputError, RefusedError
from covey.core.files import make_folder, parse
from covey.core.gateway import CHUNK_BYTES, Gateway
from covey.core.runtime import PolicyRuntime

_BASE_URL = "gateway://fleet/"


class _Fetcher(FetcherInterface):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def _fetch(self, url: str) -> Iterator[bytes]:
        """TUF stops reading at the length that it expects."""
        for offset in count(0, CHUNK_BYTES):
            chunk = self._gateway.download(url.removeprefix(_BASE_URL), offset)
            if chunk is None:
                raise DownloadHTTPError(f"{url} does not exist", 404)
            yield chunk
            if len(chunk) < CHUNK_BYTES:
                return


def update(directory: RobotDirectory, gateway: Gateway, now: datetime) -> None:
    """Whatever fails, the installed policy stays."""
    make_folder(directory.trusted)
    try:
        updater = Updater(
            str(directory.trusted),
            f"{_BASE_URL}metadata/",
            target_base_url=f"{_BASE_URL}targets/",
            fetcher=_Fetcher(gateway),
            bootstrap=directory.enrolment.release_root,
        )
        updater._trusted_set.reference_time = now  # python-tuf has no setting for the clock
        _install_assigned(directory, updater)
    except (RepositoryError, DownloadError, InputError, ValueError) as error:
        raise RefusedError(f"the update does not verify: {error}") from None


def _install_assigned(directory: RobotDirectory, updater: Updater) -> None:
    settings, slots = directory.settings, Slots(directory.policies)
    if (target := updater.get_targetinfo(bundle.assignment_target(settings.name))) is None:
        return
    assignment = parse(Assignment, _download(updater, target), target.path)
    if not (active := slots.active) or active.version != assignment.version:
        slots.install(*_fetch(directory, updater, assignment))
    if assignment.shadow:
        slots.hold_shadow(*_fetch(directory, updater, assignment.shadow))
    elif slots.shadow:
        slots.hold_shadow(None)


def _fetch(
    directory: RobotDirectory, updater: Updater, assignment: Assignment
) -> tuple[Manifest, bytes]:
    settings = directory.settings
    if (target := updater.get_targetinfo(bundle.bundle_target(assignment.version))) is None:
        raise RefusedError(f"the release key has not signed release {assignment.version}")
    manifest = parse(Manifest, (target.custom or {}).get("manifest", ""), target.path)
    if settings.hardware not in manifest.hardware:
        models = ", ".join(manifest.hardware)
        raise RefusedError(f"the release is for {models}, not {settings.hardware}")
    key = bundle.unwrap(assignment, directory.wrapping_key)
    onnx = bundle.unseal(_download(updater, target), key, manifest)
    runtime = PolicyRuntime(onnx)
    if not np.isfinite(runtime(runtime.header.contract.observation_offset[None])).all():
        raise RefusedError(f"release {manifest.version} gives actions that are not numbers")
    return manifest, onnx


def _download(updater: Updater, target: TargetFile) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return Path(updater.download_target(target, f"{folder}/target")).read_bytes()
