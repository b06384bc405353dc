"""The secure sum's messages, in the order in which they are sent."""

from pydantic import NonNegativeInt

from covey.core.protocol.identity import Certificate
from covey.core.values import Array, Bytes32, Name, WireMessage

KEY_BYTES = 32
SHARE_WORDS = 16  # of one 32-byte secret
BOX_BYTES = 2 * 4 * SHARE_WORDS + 16  # the shares of two secrets, and a tag


class MemberKeys(WireMessage, wire_name="Keys"):
    """A robot's public keys: one to receive shares by, then one for the masks of each sum."""

    certificate: Certificate
    keys: bytes
    signature: bytes

    @property
    def robot(self) -> str:
        return self.certificate.identity.robot

    @property
    def box_key(self) -> bytes:
        return self.keys[:KEY_BYTES]

    def mask_key(self, index: int) -> bytes:
        return self.keys[(index + 1) * KEY_BYTES :][:KEY_BYTES]


class SessionRoster(WireMessage, wire_name="Roster"):
    session: Bytes32
    members: tuple[Name, ...]
    holders: tuple[MemberKeys, ...]  # of the robot that this is sent to


class EncryptedShares(WireMessage, wire_name="Boxes"):
    boxes: Array  # uint8 [holders, sums, BOX_BYTES], each encrypted for its holder


class MaskedVector(WireMessage, wire_name="Masked"):
    words: Array  # uint32 [size]


class UnmaskRequest(WireMessage, wire_name="Unmask"):
    session: Bytes32
    index: NonNegativeInt
    included: tuple[Name, ...]  # the robots whose vectors are in the sum
    boxes: Array  # uint8 [dealers, BOX_BYTES], from the holders that dealt


class RevealedShares(WireMessage, wire_name="Revealed"):
    shares: Array  # uint32 [dealers, SHARE_WORDS]: of an included one's seed, or another's key
