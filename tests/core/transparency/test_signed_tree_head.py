import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from covey.core.errors import RefusedError
from covey.core.transparency.signed_tree_head import Checkpoint

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
PUBLIC = KEY.public_key().public_bytes_raw()


def signed(checkpoint, key):
    return checkpoint.note(key.public_key().public_bytes_raw(), key.sign(checkpoint.text))


def test_a_checkpoint_verifies_only_unchanged_and_under_its_key():
    checkpoint = Checkpoint("covey/test", 12, bytes(32))
    note, other = signed(checkpoint, KEY), Ed25519PrivateKey.generate()
    witnessed = note + signed(checkpoint, other).splitlines(keepends=True)[-1]
    assert Checkpoint.verified(witnessed, PUBLIC) == checkpoint
    for forged in note.replace("\n12\n", "\n11\n"), signed(checkpoint, other), "", note[:-9]:
        with pytest.raises(RefusedError):
            Checkpoint.verified(forged, PUBLIC)
