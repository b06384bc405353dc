"""A release as it travels: encrypted once, with its key wrapped for each robot."""

import os
from datetime import date
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import PositiveInt

from covey.core.errors import RefusedError
from covey.core.spend import Spend
from covey.core.values import Digest, Name, Value, sha256

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE_BYTES = 12


class Manifest(Value):
    """What the release key says about a bundle."""

    format: Literal[1] = 1
    version: PositiveInt
    parent: PositiveInt | None
    day: date
    hardware: tuple[str, ...]  # the models that may run it
    policy_sha256: Digest
    privacy: Spend | None  # of the training that led from the parent to this policy
    gated_by_clips: bool  # this release or an ancestor; clips lie outside the epsilon
    overridden: bool  # released without passing its gates


class Assignment(Value):
    """What the online key says that one robot should run."""

    format: Literal[1] = 1
    robot: Name
    version: PositiveInt
    wrapped_key: bytes
    shadow: "Assignment | None" = None  # a second release, which only proposes


def bundle_target(version: int) -> str:
    return f"releases/{version}.bundle"


def assignment_target(robot: str) -> str:
    return f"assignments/{robot}.json"


def seal(onnx: bytes, key: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, onnx, None)


def unseal(bundle: bytes, key: bytes, manifest: Manifest) -> bytes:
    try:
        onnx = AESGCM(key).decrypt(bundle[:_NONCE_BYTES], bundle[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise RefusedError(f"release {manifest.version} does not decrypt") from None
    if sha256(onnx) != manifest.policy_sha256:
        raise RefusedError(f"release {manifest.version} is not the policy that was signed")
    return onnx


def assign(robot: str, wrapping_key: bytes, version: int, key: bytes) -> Assignment:
    recipient = X25519PublicKey.from_public_bytes(wrapping_key)
    wrapped = _SUITE.encrypt(key, recipient, info=_context(robot, version))
    return Assignment(robot=robot, version=version, wrapped_key=wrapped)


def unwrap(assignment: Assignment, private_key: X25519PrivateKey) -> bytes:
    context = _context(assignment.robot, assignment.version)
    try:
        return _SUITE.decrypt(assignment.wrapped_key, private_key, info=context)
    except (InvalidTag, ValueError):
        raise RefusedError("the release's key was wrapped for another robot") from None


def _context(robot: str, version: int) -> bytes:
    return f"covey/1 release {version} for {robot}".encode()
