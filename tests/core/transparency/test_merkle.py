import base64
import hashlib
import json
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.transparency import merkle
from covey.core.transparency.merkle import Tree


def root_by_the_rfc(leaves):
    if len(leaves) < 2:
        return hashlib.sha256(b"".join(b"\0" + leaf for leaf in leaves)).digest()
    half = 1 << (len(leaves) - 1).bit_length() - 1
    halves = root_by_the_rfc(leaves[:half]) + root_by_the_rfc(leaves[half:])
    return hashlib.sha256(b"\1" + halves).digest()


def proof_of(leaves, path):
    return [root_by_the_rfc(leaves[node.start : node.stop]) for node in path]


@given(st.lists(st.binary(max_size=4), max_size=70))
def test_appending_gives_the_root_that_rfc_6962_defines(leaves):
    assert reduce(Tree.appended, leaves, Tree()).root == root_by_the_rfc(leaves)


@given(st.integers(1, 70), st.data())
def test_a_proof_holds_for_its_own_leaf_and_tree_only(size, data):
    leaves, at = [bytes([n]) for n in range(size)], data.draw(st.integers(0, size - 1))
    root, old, wrong = root_by_the_rfc(leaves), root_by_the_rfc(leaves[: at + 1]), bytes(32)
    proof = proof_of(leaves, merkle.inclusion_path(at, size))
    assert merkle.includes(size, root, at, merkle.leaf_hash(leaves[at]), proof)
    assert not merkle.includes(size, root, at, wrong, proof)
    proof = proof_of(leaves, merkle.consistency_path(at + 1, size))
    assert merkle.extends(size, root, at + 1, old, proof)
    assert not merkle.extends(size, root, at + 1, wrong, proof)
    assert not merkle.extends(size, wrong, at + 1, old, proof)


@pytest.mark.real_data
def test_all_the_published_vectors_pass(data):
    def decoded(value):
        return base64.b64decode(value) if isinstance(value, str) else value

    valid = 0
    for path in (paths := sorted(data.glob("merkle/**/*.json"))):
        case = json.loads(path.read_text())
        proof = [decoded(digest) for digest in case["proof"] or []]
        check, names = merkle.extends, ("size2", "root2", "size1", "root1")
        if "leafIdx" in case:
            check, names = merkle.includes, ("treeSize", "root", "leafIdx", "leafHash")
        holds = check(*(decoded(case[name]) for name in names), proof)
        assert holds != case["wantErr"], path
        valid += holds
    assert (len(paths), valid) == (196, 12)
