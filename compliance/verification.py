"""Export the ledger, and check it or its export."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from covey.compliance.ledger import ERASED, Entry, Leaf, Ledger, commitment
from covey.core.checkpoint import Checkpoint, Tree
from covey.core.errors import InputError, RefusedError
from covey.core.files import parse
from covey.core.values import Bytes32, Value

MAX_LINE_BYTES = 2**24


class _Header(Value):
    format: Literal[1]
    key: Bytes32
    checkpoint: str


class Verified(Value):
    entries: int
    root: str
    key: str  # that signed the checkpoint
    erased: int
    kinds: dict[str, int]


def export(ledger: Ledger) -> bytes:
    """JSON Lines: a header with the checkpoint, then each entry. Personal bodies stay behind."""
    key = ledger.key.public_key().public_bytes_raw()
    lines = [_Header(format=1, key=key, checkpoint=ledger.checkpoint()).to_json()]
    for entry in ledger.entries():
        personal = Leaf.model_validate_json(entry.leaf).personal
        lines.append(
            (Entry(leaf=entry.leaf, salt=None, body=None) if personal else entry).to_json()
        )
    return b"\n".join(lines) + b"\n"


def verify_ledger(ledger: Ledger, since: Path | None = None) -> Verified:
    """`since` is an earlier export. Only that can show that the newest entries were removed."""
    key = ledger.key.public_key().public_bytes_raw()
    verified = _verify(ledger.entries(), ledger.checkpoint(), key, since, withheld=False)
    if misfiled := ledger.misfiled():
        raise RefusedError(f"entry {misfiled[0]} is filed under another subject than its own")
    return verified


def verify_export(path: Path, key: str | None = None, since: Path | None = None) -> Verified:
    """Without `key` this shows only that the file agrees with the key that it names itself."""
    if key is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", key):
        raise InputError(
            "the key must be the 64 hexadecimal digits that `covey ledger verify` shows"
        )
    lines = _lines(path)
    header = _header(path, lines)

    def read() -> Iterator[Entry]:
        for source, line in lines:
            try:
                yield parse(Entry, line, source)
            except InputError as error:
                raise RefusedError(str(error)) from None

    return _verify(
        read(), header.checkpoint, bytes.fromhex(key) if key else header.key, since, withheld=True
    )


def _header(path: Path, lines: Iterator[tuple[str, bytes]]) -> _Header:
    source, first = next(lines, (path, b""))
    try:
        return parse(_Header, first, source)
    except InputError as error:
        raise InputError(f"{error}. Give a file from `covey ledger export`") from None


def _verify(
    entries: Iterable[Entry], note: str, key: bytes, since: Path | None, *, withheld: bool
) -> Verified:
    checkpoint = earlier = Checkpoint.verified(note, key)
    if since:
        earlier = Checkpoint.verified(_header(since, _lines(since)).checkpoint, key)
    extends = False
    tree, kinds = Tree(), Counter[str]()
    missing: set[int] = set()
    erasures: list[str] = []
    for position, entry in enumerate(entries):
        try:
            leaf = Leaf.model_validate_json(entry.leaf)
        except ValidationError:
            raise RefusedError(f"entry {position} was altered: its leaf is malformed") from None
        if entry.salt is None and entry.body is None and leaf.personal:
            missing.add(position)
        elif (
            len(entry.salt or b"") != 32
            or commitment(entry.salt or b"", entry.body or "") != leaf.commitment
        ):
            raise RefusedError(f"entry {position} was altered: its body is not the one committed")
        elif leaf.kind == ERASED and entry.body:
            erasures.append(entry.body)
        tree = tree.appended(entry.leaf.encode())
        kinds[leaf.kind] += 1
        extends |= tree.size == earlier.size and tree.root == earlier.root
    if tree.size != checkpoint.size:
        raise RefusedError(f"the checkpoint covers {checkpoint.size} entries; found {tree.size}")
    if tree.root != checkpoint.root:
        raise RefusedError("an entry was altered or moved: the root is not the checkpoint's")
    if not extends:
        raise RefusedError(f"the ledger does not begin with the {earlier.size} entries of {since}")
    erased = {position for body in erasures for position in json.loads(body)["positions"]}
    if kept := erased - missing:
        raise RefusedError(f"entry {min(kept)} is recorded as erased, but its body is still there")
    if not withheld and (lost := missing - erased):
        raise RefusedError(f"entry {min(lost)} has lost its body, and no erasure accounts for it")
    return Verified(
        entries=tree.size, root=tree.root.hex(), key=key.hex(), erased=len(erased), kinds=kinds
    )


def _lines(path: Path) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"{path} line {number}: longer than {MAX_LINE_BYTES:,} bytes")
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                yield f"{path} line {number}", line
