"""Turn the journal into the named files.

They are written aside, committed by one rename, then moved into place: a cut at any moment leaves
a whole package. A recorder may begin the next session meanwhile.
"""

import os
import shutil
from collections import defaultdict
from math import inf
from pathlib import Path

import av

from covey.core.errors import InputError, StorageError
from covey.core.package import audio, journal, lists, tables, video
from covey.core.package.manifest import (
    CAMERA,
    CHANNEL,
    CLOUDS,
    COMMANDS,
    MANIFEST,
    MARKERS,
    SOUND,
    STAGED,
    PackageManifest,
    file_of,
    read_manifest,
)
from covey.core.package.reader import Snapshot, is_package
from covey.core.system import locks
from covey.core.system.files import move, remove, sync_file, sync_folder


def save_manifest(folder: Path, manifest: PackageManifest) -> None:
    """Makes no folder, so an erased package stays erased."""
    partial = folder / f".{MANIFEST}"
    partial.write_text(manifest.model_dump_json(indent=1))
    _make_durable(partial)
    move(partial, folder / MANIFEST)


def finish(path: Path) -> bool:
    """Make the named files whole. False if a recorder holds the package."""
    read_manifest(path)
    if not journal.numbers(path) and not (path / STAGED).exists():
        return True
    try:
        with locks.locked(path / journal.JOURNAL) as folder:  # one finisher at a time
            if (lock := locks.claim(path)) is None:
                return False
            try:
                last = max(journal.numbers(path), default=0)
            finally:
                os.close(lock)
            _move_in(path)
            if (snapshot := Snapshot(path, last)).segments:
                try:
                    manifest = _stage(snapshot)
                    if not os.path.samestat(os.fstat(folder), (path / journal.JOURNAL).stat()):
                        raise InputError(f"{path}: erased while it was being finished")
                    save_manifest(path / STAGED, manifest)
                finally:
                    _move_in(path)
    except (OSError, ValueError, av.FFmpegError) as error:
        raise StorageError(
            f"{path}: not finished ({error}); Covey can still read it. "
            "Finishing needs as much free space as the package takes"
        ) from None
    return True


def _stage(snapshot: Snapshot) -> PackageManifest:
    staged, old = snapshot.path / STAGED, snapshot.manifest
    sound, commands, sizes = old.sound, old.commands, dict(old.file_bytes)
    changed = {file_of(stream) for segment in snapshot.segments for stream in segment.spans}
    files = defaultdict[str, list[str]](list)
    for stream in snapshot.spans:
        files[file_of(stream)].append(stream)
    for stream in MARKERS, COMMANDS:  # these two always exist
        if stream not in snapshot.spans:
            changed.add(file_of(stream))
            files[file_of(stream)] = [stream]
    staged.mkdir(0o700)
    for name in changed:
        target, stream = staged / name, files[name][0]
        target.parent.mkdir(0o700, exist_ok=True)
        if stream == MARKERS:
            lists.write(target, snapshot.markers())
        elif stream == COMMANDS:
            commands = lists.write(target, snapshot.commands(-inf, inf))
        elif stream == CLOUDS:
            tables.write_clouds(target, snapshot.clouds(-inf, inf))
        elif stream == SOUND:
            earlier = snapshot.file(SOUND) if sound else None
            sound += audio.write(target, earlier, snapshot.journal_sound(-inf, inf))
        elif stream.startswith(CAMERA):
            video.write(target, snapshot.frames(stream, -inf, inf), snapshot.spans[stream].start_s)
        else:
            names = [stream.removeprefix(CHANNEL) for stream in files[name]]
            tables.write_channels(
                target, {channel: snapshot.blocks(channel, -inf, inf) for channel in names}
            )
        _make_durable(target)
        sync_folder(target.parent)
        sizes[name] = target.stat().st_size
    sync_folder(snapshot.path)
    through = snapshot.segments[-1].number
    return PackageManifest(
        through=through, streams=snapshot.spans, file_bytes=sizes, sound=sound, commands=commands
    )


def _move_in(path: Path) -> None:
    """Complete a finish that was committed, and clear away one that was not."""
    staged = path / STAGED
    if is_package(staged):
        for file in list(staged.glob("*/*")):
            (folder := path / file.parent.name).mkdir(0o700, exist_ok=True)
            move(file, folder / file.name)
        move(staged / MANIFEST, path / MANIFEST)
    shutil.rmtree(staged, ignore_errors=True)
    through = read_manifest(path).through
    remove(
        *(journal.path_of(path, number) for number in journal.numbers(path) if number <= through)
    )


def _make_durable(path: Path) -> None:
    with path.open("rb") as file:
        os.fchmod(file.fileno(), 0o600)
        sync_file(file)
