"""Check the ledger's entries against a signed checkpoint, in one pass and little memory."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import islice

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import ValidationError

from covey.compliance.ledger.log import ERASED, LOST, Leaf, LedgerEntry, commitment
from covey.core.errors import RefusedError
from covey.core.system.progress import Progress, silent
from covey.core.transparency.merkle import Tree
from covey.core.transparency.signed_tree_head import Checkpoint
from covey.core.values import Value

UNREADABLE = LedgerEntry(leaf="", signature=b"")
_STRIDE = 1024


class VerifiedLedger(Value):
    entries: int
    root: str
    key: str  # that signed the checkpoint
    erased: int  # bodies that a recorded erasure took
    lost: int  # bodies that a recorded restore could not bring back
    kinds: dict[str, int]


class _Body(IntEnum):
    HELD = 0
    MISSING = 1
    ERASED = 2
    LOST = 3


def verify(
    entries: Callable[[], Iterable[LedgerEntry]],
    note: str,
    key: bytes,
    earlier: Checkpoint | None = None,
    progress: Progress = silent,
) -> VerifiedLedger:
    """Only `earlier`, kept elsewhere, can show that the key's holder cut or rewrote the ledger.

    The entries are read again if they do not give the root, to find the first at fault.
    """
    checkpoint, tree, bodies = Checkpoint.verified(note, key), Tree(), _Bodies()
    root_then = None
    for entry in entries():
        bodies.add(entry)
        tree = tree.appended(entry.leaf.encode(errors="replace"))
        if earlier and tree.size == earlier.size:
            root_then = tree.root
        if tree.size % (16 * _STRIDE) == 0:
            progress("Verifying", tree.size, checkpoint.size)
    if (tree.size, tree.root) != (checkpoint.size, checkpoint.root):
        position = _first_unsigned(entries(), checkpoint, key)
        if not bodies.first or bodies.first[0] >= position:
            bodies.first = position, _describe_fault(entries(), position, checkpoint.size)
    elif not bodies.first and (missing := bodies.states.find(_Body.MISSING)) >= 0:
        bodies.add_fault(missing, "has lost its body, and no erasure accounts for it")
    if bodies.first:
        raise RefusedError("entry {} {}".format(*bodies.first))
    if earlier and earlier.size > tree.size:
        raise RefusedError(
            f"entry {tree.size} was dropped: the earlier checkpoint covers {earlier.size} entries"
        )
    if earlier and root_then != earlier.root:
        raise RefusedError(
            f"the first {earlier.size} entries were rewritten and signed again: "
            "they are not those of the earlier checkpoint"
        )
    return VerifiedLedger(
        entries=tree.size,
        root=tree.root.hex(),
        key=key.hex(),
        erased=bodies.states.count(_Body.ERASED),
        lost=bodies.states.count(_Body.LOST),
        kinds=bodies.kinds,
    )


class _Bodies:
    """What became of each entry's body, in a byte for each."""

    def __init__(self) -> None:
        self.states, self.kinds = bytearray(), Counter[str]()
        self.first: tuple[int, str] | None = None

    def add(self, entry: LedgerEntry) -> None:
        position, leaf = len(self.states), _leaf(entry)
        absent = entry.salt is None and entry.body is None
        self.states.append(_Body.MISSING if absent and not entry.withheld else _Body.HELD)
        if leaf is None:
            self.add_fault(position, "was altered: it is malformed")
            return
        self.kinds[leaf.kind] += 1
        if entry.withheld and not (absent and leaf.personal):
            self.add_fault(position, "was altered: only a personal body may be withheld")
        elif not absent and (
            len(entry.salt or b"") != 32
            or commitment(entry.salt or b"", entry.body or "") != leaf.commitment
        ):
            self.add_fault(position, "was altered: its body is not the one committed")
        elif leaf.kind in (ERASED, LOST) and entry.body:
            self._account(position, entry.body, _Body.ERASED if leaf.kind == ERASED else _Body.LOST)

    def add_fault(self, position: int, fault: str) -> None:
        if self.first is None or position < self.first[0]:
            self.first = position, fault

    def _account(self, own: int, body: str, fate: _Body) -> None:
        try:
            for position in json.loads(body)["positions"]:
                if self.states[position] == _Body.HELD:
                    self.add_fault(position, "is recorded as gone, but its body is still there")
                self.states[position] = fate
        except (ValueError, LookupError, TypeError, RecursionError):
            self.add_fault(own, "was altered: it does not list earlier entries")


def _first_unsigned(entries: Iterable[LedgerEntry], checkpoint: Checkpoint, key: bytes) -> int:
    """Each entry has a signature on the tree so far. Only one in a stride need be tried."""
    public = Ed25519PublicKey.from_public_bytes(key)

    def is_signed(tree: Tree, signature: bytes) -> bool:
        with suppress(InvalidSignature):
            public.verify(signature, Checkpoint(checkpoint.origin, tree.size, tree.root).text)
            return True
        return False

    def trees() -> Iterator[tuple[Tree, bytes]]:
        tree = Tree()
        for entry in islice(entries, checkpoint.size):
            yield (tree := tree.appended(entry.leaf.encode(errors="replace"))), entry.signature

    signed, steps = 0, trees()
    while stride := list(islice(steps, _STRIDE)):
        if not is_signed(*stride[-1]):
            return next((node[0].size for node in reversed(stride) if is_signed(*node)), signed)
        signed = stride[-1][0].size
    return signed


def _describe_fault(entries: Iterable[LedgerEntry], position: int, size: int) -> str:
    if position >= size:
        return f"is not under the checkpoint, which covers {size} entries"
    claims = ((leaf := _leaf(entry)) and leaf.position for entry in islice(entries, position, None))
    here, then = next(claims, size), next(claims, size)
    if here in (position, None):
        return "was altered: it is not the one that was signed"
    if then == position or position in claims:
        return "was reordered: another entry stands in its place"
    if then == position + 1 != here:
        return "was altered: it is not the one that was signed"
    return "was dropped"


def _leaf(entry: LedgerEntry) -> Leaf | None:
    try:
        return Leaf.model_validate_json(entry.leaf)
    except ValidationError:
        return None
