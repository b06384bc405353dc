import base64
import hashlib
import json
from functools import reduce

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from covey.core.checkpoint import Checkpoint, Tree
from covey.core.errors import RefusedError

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
PUBLIC = KEY.public_key().public_bytes_raw()


def root_by_the_rfc(leaves):
    if len(leaves) < 2:
        return hashlib.sha256(b"".join(b"\0" + leaf for leaf in leaves)).digest()
    half = 1 << (len(leaves) - 1).bit_length() - 1
    halves = root_by_the_rfc(leaves[:half]) + root_by_the_rfc(leaves[half:])
    return hashlib.sha256(b"\1" + halves).digest()


@given(st.lists(st.binary(max_size=4), max_size=70))
def test_appending_gives_the_root_that_rfc_6962_defines(leaves):
    assert reduce(Tree.appended, leaves, Tree()).root == root_by_the_rfc(leaves)


@pytest.mark.real_data
def test_a_first_leaf_gives_the_published_root(data):
    cases = [
        json.loads(path.read_text()) for path in data.glob("merkle/**/inclusion/*/happy*.json")
    ]
    (case,) = [
        each for each in cases if each["treeSize"] == 1 and each["leafHash"].startswith("bjQ")
    ]
    assert Tree().appended(b"").root == base64.b64decode(case["root"])


def test_a_checkpoint_verifies_only_unchanged_and_under_its_key():
    checkpoint = Checkpoint("covey/test", 12, bytes(32))
    note, other = checkpoint.signed(KEY), Ed25519PrivateKey.generate()
    witnessed = note + checkpoint.signed(other).splitlines(keepends=True)[-1]
    assert Checkpoint.verified(witnessed, PUBLIC) == checkpoint
    for forged in note.replace("\n12\n", "\n11\n"), checkpoint.signed(other), "", note[:-9]:
        with pytest.raises(RefusedError):
            Checkpoint.verified(forged, PUBLIC)
