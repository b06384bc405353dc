"""The only place where privacy noise comes from a seed."""

import hashlib

from covey.privacy.randomness import Keystream


def noise(seed: int | None, party: str) -> Keystream:
    """Repeatable with a seed, and so no longer private. Without one it is the real thing."""
    if seed is None:
        return Keystream()
    return Keystream(hashlib.sha256(f"covey lab {seed} {party}".encode()).digest())
