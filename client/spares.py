"""Second copies of the files that a robot cannot do without, and notes of what was damaged.

A spare goes before its file is written, so it is never older than the file. Putting one back is a
rename and a note is an empty file, so both work on a full disk.
"""

import os
from contextlib import suppress
from pathlib import Path

from covey.core.system import files

FOLDER = "spare"
_NOTE = ".damaged"


def content(path: Path) -> bytes | None:
    """What a file holds, or None if it is not there."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


class Spares:
    """The spares of one robot directory. Files are named by their paths."""

    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / FOLDER

    def of(self, path: Path) -> Path:
        return self._folder / path.name

    def write(self, path: Path, data: bytes, *, private: bool = False) -> None:
        """Write a file, and then its spare if there is room."""
        files.remove(self.of(path))
        files.write_atomically(path, data, private=private)
        self.refresh(path, data)

    def remove(self, path: Path) -> None:
        """Remove a file for good."""
        files.remove(self.of(path), path)

    def refresh(self, path: Path, data: bytes) -> None:
        """Make the spare equal to what the file holds, which the caller has found whole."""
        if content(spare := self.of(path)) == data:
            return
        with suppress(OSError):
            files.remove(spare)
            self._make_folder()
            files.write_atomically(spare, data, private=not path.stat().st_mode & 0o044)
            self._give_to_owner(spare)

    def put_back(self, path: Path) -> None:
        files.make_folder(path.parent)
        files.move(self.of(path), path)

    def note(self, name: str) -> None:
        """Remember that a file was damaged, until the server has heard of it."""
        with suppress(OSError):
            self._make_folder()
            (self._folder / f"{name}{_NOTE}").touch()

    def noted(self) -> list[str]:
        return sorted(note.name.removesuffix(_NOTE) for note in self._folder.glob(f"*{_NOTE}"))

    def forget_notes(self, *names: str) -> None:
        files.remove(*(self._folder / f"{name}{_NOTE}" for name in names))

    def _make_folder(self) -> None:
        files.make_folder(self._folder)
        self._give_to_owner(self._folder)

    def _give_to_owner(self, path: Path) -> None:
        """What a command makes under sudo must still serve the robot's service."""
        if os.geteuid() == 0:
            owner = self._root.stat()
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
