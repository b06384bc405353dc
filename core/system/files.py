"""Files that survive a power cut, and errors that name the file."""

import hashlib
import math
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol, TypeVar

import tomli_w
from pydantic import BaseModel, ValidationError

from covey.core.errors import InputError
from covey.core.system.temporary import clear_strays, shred_file, temporary_file, temporary_folder
from covey.core.values import describe

M = TypeVar("M", bound=BaseModel)

MAX_TOML_BYTES = 2**20
_FROM_HOME = re.compile(r"~[\w.-]*/")

_syncing = ContextVar("syncing", default=True)


class InputFile(Protocol):
    """A file that a user gives: a `Path`, or an upload. Errors call it by its `str`."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"], /) -> AbstractContextManager[BinaryIO]: ...


@contextmanager
def scratch_writes() -> Iterator[None]:
    """Do not wait for the disk. For virtual robots, whose files die with the process."""
    token = _syncing.set(False)
    try:
        yield
    finally:
        _syncing.reset(token)


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    _clear_strays_once(path.parent, os.getpid())
    with _replacing(path, private) as file:
        file.write(data)


def write_new(path: Path, data: bytes, *, private: bool = False) -> None:
    """Write a file that a user named, unless it exists."""
    refuse_existing(path)
    write_atomically(path, data, private=private)


@contextmanager
def atomic_file(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Leave either the old file or the whole new one, on disk."""
    clear_strays(path.parent)
    with _replacing(path, private) as file:
        yield file


@lru_cache(maxsize=4096)
def _clear_strays_once(folder: Path, _process: int) -> None:
    """To list a folder for each of its many small files would take quadratic time."""
    clear_strays(folder)


@contextmanager
def _replacing(path: Path, private: bool) -> Iterator[BinaryIO]:
    make_folder(path.parent)
    with temporary_file(path.parent) as (temporary, descriptor):
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            os.fchmod(descriptor, 0o600 if private else 0o644)
            yield file
            sync_file(file)
        move(temporary, path)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Give a path to write a file or folder at, which becomes the new `out` whole or not at all.

    The caller syncs the files inside a folder.
    """
    refuse_existing(out)
    make_folder(out.parent)
    with temporary_folder(out.parent) as scratch:
        yield (partial := scratch.absolute() / out.name)
        sync_folder(partial)  # it syncs a file too
        refuse_existing(out)
        move(partial, out)


def move(source: Path, target: Path) -> None:
    """Rename within one disk, replacing `target`, so that the new name survives a power cut."""
    source.replace(target)
    sync_folder(target.parent)


def sync_file(file: BinaryIO) -> None:
    file.flush()
    sync_descriptor(file.fileno())


def append_line(path: Path, line: bytes) -> None:
    """Add a line and sync it. A line that a power cut tore is closed first."""
    with path.open("a+b") as file:
        size = file.tell()
        if size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        file.write(line + b"\n")
        sync_file(file)
    if size == 0:
        sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_everything() -> None:
    if _syncing.get():
        os.sync()


def sync_descriptor(descriptor: int) -> None:
    if _syncing.get():
        os.fsync(descriptor)


def remove(*paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in {path.parent for path in paths}:
        with suppress(FileNotFoundError):
            sync_folder(folder)


def shred(*paths: Path) -> None:
    """Overwrite the files with zeros, and then remove them."""
    for path in paths:
        shred_file(path, most_bytes=math.inf)
    remove(*paths)  # for its sync of the folders


def refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out}: already exists; name a new file")


def claim_folder(folder: Path, *, create: bool = True) -> None:
    """Make sure that writing into a folder touches nothing that is already there."""
    clear_strays(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already in use; name a new or empty folder")
    if create:
        make_folder(folder)


def make_private(folder: Path) -> None:
    """Keep other users out of a folder. One that this user cannot change stays as it is."""
    with suppress(OSError):
        if (mode := folder.stat().st_mode) & 0o077:
            folder.chmod(mode & 0o7700)


def empty_folder(folder: Path) -> None:
    for child in folder.glob("*"):
        shutil.rmtree(child) if child.is_dir() else child.unlink()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def parse(kind: type[M], text: str | bytes, source: object) -> M:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise _unreadable(error, source) from None


def read_json(kind: type[M], path: Path) -> M:
    return parse(kind, path.read_bytes(), path)


def check(kind: type[M], fields: object, source: object) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _unreadable(error, source, fields) from None


def read_limited(path: InputFile, most_bytes: int, remedy: str = "is it the right file?") -> bytes:
    """Read a user's file. Raises `InputError` if it is too large, without reading the rest."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise InputError(f"{path}: larger than {most_bytes:,} bytes; {remedy}")
    return data


def load_toml(path: Path) -> dict[str, Any]:
    data = read_limited(path, MAX_TOML_BYTES)
    try:
        return dict(expand_home(tomllib.loads(data.decode("utf-8-sig"))))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not TOML in UTF-8 ({error}); correct the file") from None


def expand_home(value: Any) -> Any:
    """Expand `~/` and `~user/` as a shell would, in a text or at any depth of a TOML table."""
    if isinstance(value, dict):
        return {key: expand_home(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(expand_home, value))
    if isinstance(value, str) and _FROM_HOME.match(value):
        return os.path.expanduser(value)  # noqa: PTH111  # it keeps the name of an unknown user
    return value


def read_toml(kind: type[M], path: Path) -> M:
    return check(kind, load_toml(path), path)


def write_toml(path: Path, value: BaseModel) -> None:
    write_atomically(path, tomli_w.dumps(value.model_dump(mode="json", exclude_none=True)).encode())


def _unreadable(error: ValidationError, source: object, fields: object = None) -> InputError:
    for fault in error.errors():
        if fault["loc"] == ("format",):
            return InputError(
                f"{source}: this Covey does not know format {fault['input']!r}; upgrade Covey"
            )
    faults, places = [], [fault["loc"] for fault in error.errors()]
    for fault in error.errors():
        place = fault["loc"]
        has_faulty_entry = any(other[: len(place)] == place != other for other in places)
        if not (fault["type"] == "too_short" and has_faulty_entry):  # only those left it short
            faults.append({**fault, "loc": _by_name(place, fields)})
    return InputError(f"{source}: {describe(faults)}")


def _by_name(place: tuple[int | str, ...], fields: object) -> list[int | str]:
    """The path to a field, with the name of each entry of a list that has one, for its position."""
    path = []
    for step in place:
        if isinstance(fields, list) and isinstance(step, int) and step < len(fields):
            fields = fields[step]
            name = fields.get("name") if isinstance(fields, dict) else None
            path.append(name[:64] if isinstance(name, str) and name else step)
        else:
            fields = fields.get(step) if isinstance(fields, dict) else None
            path.append(step)
    return path
