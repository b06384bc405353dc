"""Merkle trees and their proofs, as RFC 6962 and RFC 9162 define them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

HASH_BYTES = 32


class Node(NamedTuple):
    """The full subtree of `2**height` leaves that ends with the leaf at `last`."""

    last: int
    height: int


@dataclass(frozen=True)
class Tree:
    """The roots of a tree's full subtrees, largest first: all that it takes to append."""

    size: int = 0
    peaks: tuple[bytes, ...] = ()

    def appended(self, leaf: bytes) -> "Tree":
        return self.grown(leaf)[0]

    def grown(self, leaf: bytes) -> tuple["Tree", list[bytes]]:
        """Also the hashes of the nodes that this leaf completes, by height."""
        peaks, nodes, size = list(self.peaks), [leaf_hash(leaf)], self.size
        while size & 1:
            nodes.append(_parent(peaks.pop(), nodes[-1]))
            size >>= 1
        return Tree(self.size + 1, (*peaks, nodes[-1])), nodes

    @property
    def root(self) -> bytes:
        return joined(self.peaks) if self.peaks else hashlib.sha256().digest()


def leaf_hash(leaf: bytes) -> bytes:
    return hashlib.sha256(b"\0" + leaf).digest()


def joined(peaks: Sequence[bytes]) -> bytes:
    return reduce(lambda right, left: _parent(left, right), reversed(peaks))


def cover(leaves: range) -> list[Node]:
    """The nodes whose hashes, `joined`, give the hash of a subtree's leaves."""
    nodes, start = [], leaves.start
    while start < leaves.stop:
        height = (leaves.stop - start).bit_length() - 1
        start += 1 << height
        nodes.append(Node(start - 1, height))
    return nodes


def inclusion_path(position: int, size: int) -> list[range]:
    """The subtrees whose hashes prove that a leaf is in a tree, from the leaf up."""
    return [other for _, other in _descent(position, size)][::-1]


def consistency_path(old: int, size: int) -> list[range]:
    """The subtrees whose hashes prove that a tree begins with its first `old` leaves."""
    if old in (0, size):
        return []
    path = []
    for own, other in _descent(old - 1, size):
        path.append(other)
        if own.stop == old:
            return ([own] if own.start else []) + path[::-1]
    raise ValueError(f"a tree of {size} leaves does not begin with one of {old}")


def includes(size: int, root: bytes, position: int, leaf: bytes, proof: Sequence[bytes]) -> bool:
    """`leaf` is the leaf's hash."""
    if not 0 <= position < size or len(leaf) != HASH_BYTES:
        return False
    path = inclusion_path(position, size)
    if len(path) != len(proof):
        return False
    for leaves, other in zip(path, proof, strict=True):
        leaf = _parent(other, leaf) if leaves.start < position else _parent(leaf, other)
    return leaf == root


def extends(size: int, root: bytes, old: int, old_root: bytes, proof: Sequence[bytes]) -> bool:
    """An empty tree proves nothing, so no tree extends it."""
    if not 0 < old <= size or len(path := consistency_path(old, size)) != len(proof):
        return False
    steps = list(zip(path, proof, strict=True))
    before = after = steps.pop(0)[1] if path and path[0].stop == old else old_root
    for leaves, other in steps:
        if leaves.start < old:
            before, after = _parent(other, before), _parent(other, after)
        else:
            after = _parent(after, other)
    return (before, after) == (old_root, root)


def _descent(position: int, size: int) -> Iterator[tuple[range, range]]:
    """From the root down: the half that holds the leaf, and the other."""
    start, stop = 0, size
    while stop - start > 1:
        middle = start + (1 << (stop - start - 1).bit_length() - 1)
        left, right = range(start, middle), range(middle, stop)
        own, other = (left, right) if position < middle else (right, left)
        yield own, other
        start, stop = own.start, own.stop


def _parent(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\1" + left + right).digest()
