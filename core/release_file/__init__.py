"""An exported release, and how to check it with no server. Start with `verify`.

The file is a first line, four frames and the SHA-256 of all that. The frames are every root's
metadata as a JSON list of strings, the targets metadata, the bundle, and its key or nothing.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, Root, Targets

from covey.core.errors import InputError, RefusedError
from covey.core.policy.manifest import Manifest
from covey.core.release_file import bundle, framing
from covey.core.values import Digest, Value, sha256

MAX_BYTES = bundle.MAX_BUNDLE_BYTES + 2**24
_FIRST_LINE = b"covey release 1\n"
_CHECKSUM_BYTES = 32


class VerifiedRelease(Value):
    manifest: Manifest
    root: Digest  # the fingerprint of the newest root in the file
    pinned: bool  # if not, the file vouches for itself
    signed_by: tuple[str, ...]
    expires: datetime  # the approval
    self_tested: bool  # it takes the bundle's key


def fingerprint(root: bytes) -> str:
    return sha256(root)


def require_pinned(pin: str, fingerprints: Sequence[str]) -> None:
    if not re.fullmatch(r"[0-9a-f]{64}", pin := pin.strip().lower()):
        raise InputError("--root takes the 64 hex digits that `covey release keys` prints")
    if pin not in fingerprints:
        raise RefusedError(
            "it does not rest on that root: it is another fleet's, or older than the root's last "
            "rotation or renewal"
        )


def pack(roots: Sequence[str], targets: str, sealed: bytes, key: bytes = b"") -> bytes:
    body = _FIRST_LINE + framing.join(json.dumps(roots).encode(), targets.encode(), sealed, key)
    return body + hashlib.sha256(body).digest()


def verify(path: Path, root: str | None = None) -> VerifiedRelease:
    """Check the signatures of a file from `covey release export`, with no fleet and no network.

    `root` is the fleet's root as `covey release keys` prints it. Without it, this shows only that
    the file agrees with its own keys. Returns the manifest and the signers. An expired approval
    still verifies, so check `expires`. Raises `RefusedError` if the file was altered, is revoked or
    is another fleet's, and `InputError` if it is no release.

        verify(Path("3.release"), root).manifest.version
    """
    with path.open("rb") as file:
        if (first := file.read(len(_FIRST_LINE))) != _FIRST_LINE:
            newer = re.match(rb"covey release [0-9]", first)
            remedy = "upgrade Covey" if newer else "make one with `covey release export`"
            raise InputError(f"{path}: not an exported release that this Covey knows; {remedy}")
        rest = file.read(MAX_BYTES)
    body, checksum = rest[:-_CHECKSUM_BYTES], rest[-_CHECKSUM_BYTES:]
    try:
        if hashlib.sha256(first + body).digest() != checksum:
            raise RefusedError("it was changed or cut short")
        return _verified(*framing.split(body, 4), pin=root)
    except RefusedError as error:
        raise RefusedError(f"{path}: {error}") from None
    except (RepositoryError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RefusedError(f"{path}: it does not verify: {error}") from None


def _verified(*parts: bytes, pin: str | None) -> VerifiedRelease:
    listed, targets_json, sealed, key = parts
    roots = [load.encode() for load in json.loads(listed)]
    root, targets = _newest(roots), Metadata[Targets].from_bytes(targets_json)
    if pin is not None:
        require_pinned(pin, [fingerprint(root_json) for root_json in roots])
    signed = "targets", targets.signed_bytes, targets.signatures
    root.verify_delegate(*signed)
    manifest = bundle.manifest_in(sealed)
    if manifest.version in targets.signed.unrecognized_fields.get(bundle.REVOKED, ()):
        raise RefusedError(f"release {manifest.version} is revoked")
    if not (target := targets.signed.targets.get(bundle.bundle_target(manifest.version))):
        raise RefusedError(f"the release key has not signed release {manifest.version}")
    target.verify_length_and_hashes(sealed)
    if key:
        bundle.self_tested(sealed, key)
    return VerifiedRelease(
        manifest=manifest,
        root=fingerprint(roots[-1]),
        pinned=pin is not None,
        signed_by=tuple(sorted(root.get_verification_result(*signed).signed)),
        expires=min(targets.signed.expires, root.expires),
        self_tested=bool(key),
    )


def _newest(roots: Sequence[bytes]) -> Root:
    """Each must be signed by its own root keys, and by those of the one before."""
    trusted: Root | None = None
    for root in map(Metadata[Root].from_bytes, roots):
        if trusted and root.signed.version != trusted.version + 1:
            raise RefusedError(f"root {trusted.version + 1} is missing")
        for signer in trusted or root.signed, root.signed:
            signer.verify_delegate("root", root.signed_bytes, root.signatures)
        trusted = root.signed
    if trusted is None:
        raise RefusedError("it has no root")
    return trusted
