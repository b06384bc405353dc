"""Clips on their way in. A part that a crash loses is sent again, so none is synced."""

import os
import time
from pathlib import Path

from covey.core.data.clip import MAX_BYTES
from covey.core.errors import InputError
from covey.core.protocol.gateway import ClipChunk
from covey.core.system.files import remove
from covey.core.values import sha256

_AT_ONCE = 4  # for each robot; a fifth drops the oldest
_KEPT_S = 30 * 86_400


class Uploads:
    def __init__(self, fleet: Path, robot: str) -> None:
        self._folder = fleet / "uploads" / robot

    def add(self, chunk: ClipChunk) -> int | bytes:
        """The whole clip, or how much of it is here. A chunk from elsewhere in it is ignored."""
        if chunk.size > MAX_BYTES:
            raise InputError(f"a clip has {chunk.size:,} bytes; the limit is {MAX_BYTES:,}")
        if chunk.offset + len(chunk.data) > chunk.size:
            raise InputError("a chunk runs past the end of its clip")
        if len(chunk.data) == chunk.size and sha256(chunk.data) == chunk.sha256:
            return chunk.data
        path = self._folder / chunk.sha256
        held = path.stat().st_size if path.exists() else 0
        if chunk.data and chunk.offset == held:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with path.open("ab") as file:
                held += file.write(chunk.data)
            others = sorted(set(self._folder.iterdir()) - {path}, key=os.path.getmtime)
            remove(*others[: 1 - _AT_ONCE])
        if held < chunk.size:
            return held
        data = path.read_bytes()
        if sha256(data) == chunk.sha256:
            return data
        self.forget(chunk.sha256)
        return 0

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


def parts(fleet: Path, robot: str) -> list[Path]:
    return list((fleet / "uploads" / robot).glob("*"))


def expire(fleet: Path) -> None:
    oldest_s = time.time() - _KEPT_S
    remove(*(part for part in fleet.glob("uploads/*/*") if part.stat().st_mtime < oldest_s))
