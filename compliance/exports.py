"""The ledger as an auditor gets it, and checks it alone: an export, a checkpoint, or a proof."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from covey.compliance.ledger.log import Inclusion, Leaf, LedgerEntry
from covey.compliance.ledger.verification import UNREADABLE, VerifiedLedger, verify
from covey.core.errors import InputError, RefusedError, Remedy, prefixed
from covey.core.system.files import InputFile, parse
from covey.core.system.progress import Progress, silent
from covey.core.transparency import merkle
from covey.core.transparency.signed_tree_head import Checkpoint
from covey.core.values import Bytes32, Value

MAX_LINE_BYTES = 2**24


class _Header(Value):
    format: Literal[1]
    key: Bytes32
    checkpoint: str


def lines(entries: Iterable[LedgerEntry], note: str, key: bytes) -> Iterator[bytes]:
    """JSON Lines: a header with the checkpoint, then each entry. Personal bodies stay behind."""
    yield _Header(format=1, key=key, checkpoint=note).to_json() + b"\n"
    for entry in entries:
        if entry.body is not None and '"personal":false' not in entry.leaf:
            entry = LedgerEntry(leaf=entry.leaf, signature=entry.signature, withheld=True)
        yield entry.model_dump_json(exclude_defaults=True).encode() + b"\n"


def verify_export(
    path: Path, key: str | None = None, checkpoint: Path | None = None, progress: Progress = silent
) -> VerifiedLedger:
    """Check an exported ledger, or the proof of one entry, with no fleet and no network.

    `key` is the ledger's public key in hex, and `checkpoint` a file kept from an earlier audit.
    Without either, this shows only that the file agrees with its own key. Returns the counts of
    what was verified. Raises `RefusedError`, naming the first entry at fault, if it was altered,
    and `InputError` if it is no export.

        verify_export(Path("ledger.jsonl"), key).entries
    """
    if key is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", key):
        raise InputError(
            "the key must be the 64 hexadecimal digits that `covey ledger verify` shows"
        )
    first = next(_lines(path), b"")
    with suppress(ValidationError):
        proof = Inclusion.model_validate_json(first)
        if checkpoint:
            raise InputError(f"{path}: a proof of one entry; --checkpoint needs a whole export")
        return _verify_proof(proof, bytes.fromhex(key) if key else proof.key)
    try:
        header = parse(_Header, first, path)
    except InputError as error:
        raise InputError(f"{error}. Give a file from `covey ledger export`") from None

    def entries() -> Iterator[LedgerEntry]:
        for line in islice(_lines(path), 1, None):
            try:
                yield LedgerEntry.model_validate_json(line)
            except ValidationError:
                yield UNREADABLE

    signer = bytes.fromhex(key) if key else header.key
    earlier = read_checkpoint(checkpoint, signer) if checkpoint else None
    return verify(entries, header.checkpoint, signer, earlier, progress)


def read_checkpoint(path: InputFile, key: bytes) -> Checkpoint:
    """From a checkpoint's own file, a robot's too, or from an earlier export or proof."""
    head = [line.decode(errors="replace") for line in islice(_lines(path), 64)]
    note = "\n".join([*head[:3], "", *head[3:], ""])
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        note = str(json.loads(head[0])["checkpoint"])
    if "\N{EM DASH}" not in note:
        raise InputError(
            f"{path}: not a checkpoint in UTF-8",
            Remedy("command", "give one from {}", ("ledger checkpoint",), "download one here"),
        )
    with prefixed(path):
        return Checkpoint.verified(note, key)


def _verify_proof(proof: Inclusion, key: bytes) -> VerifiedLedger:
    head, leaf = Checkpoint.verified(proof.checkpoint, key), parse(Leaf, proof.leaf, "the proof")
    hashed = merkle.leaf_hash(proof.leaf.encode())
    if not merkle.includes(head.size, head.root, leaf.position, hashed, proof.proof):
        raise RefusedError(f"entry {leaf.position} is not shown to be under the checkpoint")
    return VerifiedLedger(
        entries=1, root=head.root.hex(), key=key.hex(), erased=0, lost=0, kinds={leaf.kind: 1}
    )


def _lines(path: InputFile) -> Iterator[bytes]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"{path} line {number}: longer than {MAX_LINE_BYTES:,} bytes")
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                yield line
