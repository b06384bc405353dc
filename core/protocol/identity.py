"""Who a robot is: its keys, and the fleet's word for them."""

from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from covey.core.errors import RefusedError
from covey.core.values import Bytes32, Name, Value, WireMessage


class Identity(WireMessage, wire_name="Identity"):
    robot: Annotated[Name, 1]
    signing_key: Annotated[Bytes32, 2]  # Ed25519
    wrapping_key: Annotated[Bytes32, 3]  # X25519, for the keys of releases


class Certificate(Value):
    identity: Identity
    signature: bytes

    def verified(self, fleet_key: bytes) -> Identity:
        verify(fleet_key, self.signature, "enrolment", self.identity.to_json())
        return self.identity


def certify(identity: Identity, fleet_key: Ed25519PrivateKey) -> Certificate:
    return Certificate(
        identity=identity, signature=sign(fleet_key, "enrolment", identity.to_json())
    )


def sign(key: Ed25519PrivateKey, subject: str, content: bytes) -> bytes:
    """`subject` keeps a signature on one kind of statement from passing for another kind."""
    return key.sign(_statement(subject, content))


def verify(public_key: bytes, signature: bytes, subject: str, content: bytes) -> None:
    try:
        key = Ed25519PublicKey.from_public_bytes(public_key)
        key.verify(signature, _statement(subject, content))
    except InvalidSignature:
        raise RefusedError(f"the signature on the {subject} does not verify") from None


def _statement(subject: str, content: bytes) -> bytes:
    return f"covey/1 {subject}\n".encode() + content
