"""A release as it travels: encrypted once, with its key wrapped for each robot.

A bundle is its manifest in the clear, then the ONNX file and its test vectors under AES-GCM.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import PositiveInt

from covey.core.errors import RefusedError, prefixed
from covey.core.policy.formats import refuse_other_paths
from covey.core.policy.manifest import Manifest
from covey.core.release_file import framing, self_test
from covey.core.system.files import parse, read_limited
from covey.core.values import Name, Value, sha256

MAX_POLICY_BYTES = 2**28
MAX_BUNDLE_BYTES = MAX_POLICY_BYTES + 2**26
MAX_ASSIGNMENT_BYTES = 2**12
ONLINE_LIFE = timedelta(days=14)  # of what the online key signs
REVOKED = "covey-revoked"  # the field of TUF's targets that lists revoked releases

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_NONCE_BYTES = 12


class SelfTestError(RefusedError):
    """The bundle is the one that was signed, but it does not run here as it did there."""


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


def seal(manifest: Manifest, onnx: bytes, key: bytes) -> bytes:
    """Encrypt a policy with its test vectors, which are drawn at random and come from no log."""
    header, nonce = manifest.to_json(), os.urandom(_NONCE_BYTES)
    secret = framing.join(onnx, *self_test.vectors(manifest, onnx))
    return framing.join(header, nonce, AESGCM(key).encrypt(nonce, secret, header))


def manifest_in(bundle: bytes) -> Manifest:
    return parse(Manifest, bytes(framing.views(bundle, 3)[0]), "the bundle's manifest")


def unseal(bundle: bytes, key: bytes) -> bytes:
    """The ONNX file."""
    return _decrypted(bundle, key)[0]


def self_tested(bundle: bytes, key: bytes) -> bytes:
    """The ONNX file, if it has the manifest's contract and gives the signed actions here."""
    manifest, (onnx, inputs, outputs) = manifest_in(bundle), _decrypted(bundle, key)
    if fault := self_test.fault(manifest, onnx, inputs, outputs):
        raise SelfTestError(f"release {manifest.version} fails its self-test: {fault}")
    return onnx


def _decrypted(bundle: bytes, key: bytes) -> list[bytes]:
    manifest, (header, nonce, sealed) = manifest_in(bundle), framing.views(bundle, 3)
    try:
        parts = framing.split(AESGCM(key).decrypt(nonce, sealed, header), 3)
    except (InvalidTag, ValueError):
        raise RefusedError(f"release {manifest.version} does not decrypt") from None
    if sha256(parts[0]) != manifest.policy_sha256:
        raise RefusedError(f"release {manifest.version} is not the policy that was signed")
    return parts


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


def read_policy(path: Path) -> bytes:
    """Read a user's ONNX file, unless it is too large to be released or in another format."""
    with prefixed(path):
        refuse_other_paths(path)
    return read_limited(path, MAX_POLICY_BYTES, "is it a policy?")
