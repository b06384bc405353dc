"""The server's side of the secure sum. It has no I/O, and holds one vector however many arrive."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from covey.core.errors import RefusedError
from covey.core.values import Array
from covey.privacy.secure_sum import shamir
from covey.privacy.secure_sum.graph import Graph, SessionShape
from covey.privacy.secure_sum.masks import agree, apply_mask
from covey.privacy.secure_sum.messages import (
    BOX_BYTES,
    SHARE_WORDS,
    EncryptedShares,
    MaskedVector,
    MemberKeys,
    RevealedShares,
    SessionRoster,
    UnmaskRequest,
)


class Collector:
    """A session, from checked keys on: it passes the boxes between the robots."""

    def __init__(
        self, shape: SessionShape, session: bytes, binding: bytes, keys: Mapping[str, MemberKeys]
    ) -> None:
        self.session, self.keys = session, keys
        self.graph = Graph(shape, tuple(sorted(keys)), binding)
        self.boxes: dict[str, Array] = {}

    @property
    def dealers(self) -> tuple[str, ...]:
        return tuple(sorted(self.boxes))

    def roster(self, robot: str) -> SessionRoster:
        holders = tuple(self.keys[name] for name in self.graph.holders(robot))
        return SessionRoster(session=self.session, members=self.graph.members, holders=holders)

    def take_boxes(self, robot: str, reply: EncryptedShares) -> None:
        expected = len(self.graph.holders(robot)), self.graph.shape.sums, BOX_BYTES
        _expect(reply.boxes, "|u1", expected)
        self.boxes[robot] = reply.boxes

    def dealing_holders(self, robot: str) -> list[str]:
        return [name for name in self.graph.holders(robot) if name in self.boxes]


class MaskedSum:
    """One of a session's sums: masked vectors come in, then shares, then the total comes out."""

    def __init__(self, collector: Collector, index: int, size: int, question: bytes) -> None:
        self._collector, self._index = collector, index
        self._context = collector.graph.binding + question
        self._words = np.zeros(size, dtype="<u4")
        self._included: set[str] = set()
        self._shares: dict[str, dict[int, Array]] = {name: {} for name in collector.boxes}

    def take_masked(self, robot: str, reply: MaskedVector) -> None:
        _expect(reply.words, "<u4", self._words.shape)
        if robot in self._included:
            raise RefusedError("a second vector from one robot")
        self._words += reply.words
        self._included.add(robot)

    def unmask_request(self, robot: str) -> UnmaskRequest:
        collector = self._collector
        boxes = [
            collector.boxes[dealer][collector.graph.share_index(dealer, robot), self._index]
            for dealer in collector.dealing_holders(robot)
        ]
        return UnmaskRequest(
            session=collector.session,
            index=self._index,
            included=tuple(sorted(self._included)),
            boxes=np.stack(boxes),
        )

    def take_shares(self, robot: str, reply: RevealedShares) -> None:
        dealers = self._collector.dealing_holders(robot)
        _expect(reply.shares, "<u4", (len(dealers), SHARE_WORDS))
        for dealer, share in zip(dealers, reply.shares, strict=True):
            self._shares[dealer][self._collector.graph.share_index(dealer, robot)] = share

    def total(self) -> Array:
        collector, words = self._collector, self._words.copy()
        for dealer in collector.boxes:
            secret = self._secret(dealer)
            if dealer in self._included:
                apply_mask(words, secret, self._context, add=False)
                continue
            key = X25519PrivateKey.from_private_bytes(secret)
            for peer in self._included.intersection(collector.graph.holders(dealer)):
                agreed = agree(key, collector.keys[peer].mask_key(self._index))
                apply_mask(words, agreed, self._context, add=dealer < peer)
        return words

    def _secret(self, dealer: str) -> bytes:
        shares, threshold = self._shares[dealer], self._collector.graph.shape.threshold
        if len(shares) < threshold:
            raise RefusedError(f"{len(shares)} shares of a secret came back; it takes {threshold}")
        # With a share to spare, one that is corrupt can be left out.
        for holders in combinations(sorted(shares)[: threshold + 1], threshold):
            with suppress(RefusedError):
                return shamir.combine(holders, np.stack([shares[holder] for holder in holders]))
        raise RefusedError("the shares that came back do not belong to one secret")


def _expect(array: Array, dtype: str, shape: tuple[int, ...]) -> None:
    if (array.dtype.str, array.shape) != (dtype, shape):
        raise RefusedError(f"expected {dtype} {shape}, not {array.dtype.str} {array.shape}")
