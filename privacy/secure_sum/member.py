"""A robot's side of the secure sum. It has no I/O, and keeps these rules:

- It masks only with keys that enrolled robots signed for this session.
- It masks once for each sum, and the mask depends on all that it was asked.
- It reveals shares once for each sum, so never of both secrets of one robot.
- It reveals nothing for a sum of fewer robots than the plan's survivors.
"""

import os
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.core.errors import RefusedError
from covey.core.protocol.identity import Certificate, sign
from covey.core.values import Array
from covey.privacy.secure_sum import shamir
from covey.privacy.secure_sum.graph import Graph, SessionShape
from covey.privacy.secure_sum.masks import KEYS_SUBJECT, agree, apply_mask, check_keys, derive
from covey.privacy.secure_sum.messages import (
    BOX_BYTES,
    KEY_BYTES,
    SHARE_WORDS,
    EncryptedShares,
    MaskedVector,
    MemberKeys,
    RevealedShares,
    SessionRoster,
    UnmaskRequest,
)


class Member:
    def __init__(
        self,
        shape: SessionShape,
        binding: bytes,
        certificate: Certificate,
        signing_key: Ed25519PrivateKey,
        fleet_key: bytes,
    ) -> None:
        self._shape, self._binding, self._fleet_key = shape, binding, fleet_key
        self._box_key = X25519PrivateKey.generate()
        self._mask_keys = [X25519PrivateKey.generate() for _ in range(shape.sums)]
        self._seeds = [os.urandom(KEY_BYTES) for _ in range(shape.sums)]
        private = [self._box_key, *self._mask_keys]
        public = b"".join(key.public_key().public_bytes_raw() for key in private)
        signature = sign(signing_key, KEYS_SUBJECT, binding + public)
        self.keys = MemberKeys(certificate=certificate, keys=public, signature=signature)

        self._members: frozenset[str] = frozenset()
        self._holders: dict[str, MemberKeys] = {}
        self._agreed: dict[str, bytes] = {}
        self._last_masked = self._last_revealed = -1

    def deal(self, roster: SessionRoster) -> EncryptedShares:
        shape, me, members = self._shape, self.keys.robot, frozenset(roster.members)
        if self._members:
            raise RefusedError("the shares are already dealt")
        if not shape.survivors <= len(members) == len(roster.members) <= shape.cohort:
            raise RefusedError("the roster's size is not the plan's")
        if me not in members or self.keys not in roster.holders:
            raise RefusedError("the roster lacks this robot's keys")
        holders = {keys.robot: keys for keys in roster.holders}
        if tuple(holders) != Graph(shape, roster.members, self._binding).holders(me):
            raise RefusedError("the roster gives the wrong neighbours")
        for keys in holders.values():
            check_keys(keys, self._fleet_key, self._binding, shape.sums)
        self._agreed = {name: agree(self._box_key, keys.box_key) for name, keys in holders.items()}
        self._members, self._holders = members, holders

        pairs = zip(self._seeds, self._mask_keys, strict=True)
        secrets = b"".join(seed + key.private_bytes_raw() for seed, key in pairs)
        shares = shamir.split(secrets, len(holders), shape.threshold)
        sealed = []
        for holder, row in zip(holders, shares, strict=True):
            cipher = self._cipher(holder, dealer=me, holder=holder)
            for index, share in enumerate(row.reshape(shape.sums, -1)):
                sealed.append(cipher.encrypt(_nonce(index), share.tobytes(), None))
        boxes = np.frombuffer(b"".join(sealed), dtype=np.uint8)
        return EncryptedShares(boxes=boxes.reshape(len(holders), shape.sums, BOX_BYTES))

    def mask(
        self, words: Array, index: int, dealers: Sequence[str], question: bytes
    ) -> MaskedVector:
        """`question` is a hash of the request, with the model: unequal ones do not cancel."""
        me, peers = self.keys.robot, self._dealing_holders(dealers)
        if not max(self._last_masked, self._last_revealed) < index < self._shape.sums:
            raise RefusedError(f"sum {index} is closed")
        self._last_masked = index
        masked, context = words.astype("<u4"), self._binding + question
        apply_mask(masked, self._seeds[index], context, add=True)
        for peer in peers:
            if peer != me:
                secret = agree(self._mask_keys[index], self._holders[peer].mask_key(index))
                apply_mask(masked, secret, context, add=me < peer)
        return MaskedVector(words=masked)

    def reveal(self, request: UnmaskRequest, dealers: Sequence[str]) -> RevealedShares:
        included, peers = set(request.included), self._dealing_holders(dealers)
        if not self._last_revealed < request.index < self._shape.sums:
            raise RefusedError(f"sum {request.index} is closed")
        if len(included) < self._shape.survivors or not included <= set(dealers):
            raise RefusedError(f"a sum needs {self._shape.survivors} of the robots that dealt")
        if request.boxes.shape != (len(peers), BOX_BYTES):
            raise RefusedError("the boxes are not those of this robot's neighbours")
        self._last_revealed = request.index
        shares = []
        for dealer, box in zip(peers, request.boxes, strict=True):
            cipher = self._cipher(dealer, dealer=dealer, holder=self.keys.robot)
            try:
                both = cipher.decrypt(_nonce(request.index), box.tobytes(), None)
            except InvalidTag:
                raise RefusedError(f"the box from {dealer} was altered") from None
            seed, key = np.frombuffer(both, dtype="<u4").reshape(2, SHARE_WORDS)
            shares.append(seed if dealer in included else key)
        return RevealedShares(shares=np.stack(shares))

    def _dealing_holders(self, dealers: Sequence[str]) -> list[str]:
        dealing = set(dealers)
        holders = [name for name in self._holders if name in dealing]
        enough = len(dealing) >= self._shape.survivors and len(holders) >= self._shape.threshold
        if not (enough and self.keys.robot in dealing and dealing <= self._members):
            raise RefusedError("too few of the roster's robots dealt their shares")
        return holders

    def _cipher(self, peer: str, *, dealer: str, holder: str) -> AESGCM:
        context = b"box " + self._binding + f"{dealer} {holder}".encode()
        return AESGCM(derive(self._agreed[peer], context))


def _nonce(index: int) -> bytes:
    return index.to_bytes(12)
