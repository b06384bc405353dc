import os
from itertools import combinations

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import RefusedError
from covey.core.protocol.identity import Identity, certify
from covey.privacy.dp.plan import Plan
from covey.privacy.secure_sum import shamir
from covey.privacy.secure_sum.collector import Collector, MaskedSum
from covey.privacy.secure_sum.graph import shape_for
from covey.privacy.secure_sum.masks import apply_mask
from covey.privacy.secure_sum.member import Member
from covey.privacy.secure_sum.messages import RevealedShares

FLEET, SESSION, BINDING, SIZE = Ed25519PrivateKey.generate(), bytes(32), b"plan", 50


def shape(cohort):
    guarantee = {"epsilon": 8}
    return shape_for(
        Plan(task={"name": "a"}, guarantee=guarantee, cohort=cohort, episodes=1, rounds=2)
    )


def member(name, cohort, signer=FLEET, binding=BINDING):
    key = Ed25519PrivateKey.generate()
    identity = Identity(
        robot=name, signing_key=key.public_key().public_bytes_raw(), wrapping_key=bytes(32)
    )
    fleet_key = FLEET.public_key().public_bytes_raw()
    return Member(shape(cohort), binding, certify(identity, signer), key, fleet_key)


class Session:
    def __init__(self, cohort, no_keys=(), no_boxes=()):
        self.members = {f"r{n}": member(f"r{n}", cohort) for n in range(cohort) if n not in no_keys}
        keys = {name: member.keys for name, member in self.members.items()}
        self.collector = Collector(shape(cohort), SESSION, BINDING, keys)
        self.vectors = {name: np.frombuffer(os.urandom(4 * SIZE), "<u4") for name in keys}
        for name, sender in self.members.items():
            if int(name[1:]) not in no_boxes:
                self.collector.take_boxes(name, sender.deal(self.collector.roster(name)))
        self.dealers = self.collector.dealers

    def collect(self, robots, index=0, questions=()):
        total = MaskedSum(self.collector, index, SIZE, b"model")
        for name in robots:
            question = b"another model" if name in questions else b"model"
            masked = self.members[name].mask(self.vectors[name], index, self.dealers, question)
            assert (masked.words != self.vectors[name]).all()
            total.take_masked(name, masked)
        return total

    def unmask(self, total, robots):
        for name in robots:
            total.take_shares(
                name, self.members[name].reveal(total.unmask_request(name), self.dealers)
            )
        return total.total()

    def true_sum(self, robots):
        return np.sum([self.vectors[name] for name in robots], axis=0, dtype=np.uint32)


@settings(max_examples=25)
@given(st.integers(1, 15), st.data())
def test_a_third_may_drop_out_at_any_stages(cohort, data):
    leavers = data.draw(st.permutations(range(cohort)))[: cohort // 3]
    stages = {number: data.draw(st.integers(0, 3)) for number in leavers}

    def gone(stage):
        return {number for number, left in stages.items() if left <= stage}

    session = Session(cohort, gone(0), gone(1))
    senders, revealers = ([f"r{n}" for n in range(cohort) if n not in gone(at)] for at in (2, 3))
    total = session.unmask(session.collect(senders), revealers)
    np.testing.assert_equal(total, session.true_sum(senders))


def test_a_large_cohort_uses_few_neighbours_and_survives_a_third_leaving():
    session = Session(120)
    assert session.collector.graph.shape.neighbours < 60
    stayers = [name for at, name in enumerate(session.dealers) if at % 3]
    np.testing.assert_equal(
        session.unmask(session.collect(stayers), stayers), session.true_sum(stayers)
    )


def test_a_robot_that_misses_one_sum_joins_the_next():
    session = Session(6)
    for index, robots in enumerate([session.dealers[2:], session.dealers]):
        total = session.unmask(session.collect(robots, index), robots)
        np.testing.assert_equal(total, session.true_sum(robots))


def test_nothing_is_revealed_for_a_sum_below_the_threshold():
    session = Session(9)
    with pytest.raises(RefusedError, match="a sum needs 6"):
        session.unmask(session.collect(session.dealers[:5]), session.dealers[:1])


def test_too_few_shares_give_no_total():
    session = Session(9)
    with pytest.raises(RefusedError, match="5 shares"):
        session.unmask(session.collect(session.dealers), session.dealers[:5])


def test_a_robot_never_gives_up_both_secrets_of_a_peer():
    session = Session(6)
    request, robot = session.collect(session.dealers).unmask_request("r0"), session.members["r0"]
    robot.reveal(request, session.dealers)
    with pytest.raises(RefusedError, match="closed"):
        robot.reveal(request.model_copy(update={"included": session.dealers[:-1]}), session.dealers)


def test_a_box_of_one_sum_does_not_open_in_another():
    session = Session(6)
    request = session.collect(session.dealers).unmask_request("r0").model_copy(update={"index": 1})
    with pytest.raises(RefusedError, match="altered"):
        session.members["r0"].reveal(request, session.dealers)


def test_a_robot_masks_once_for_each_sum():
    session = Session(3)
    session.collect(["r0"])
    with pytest.raises(RefusedError, match="closed"):
        session.collect(["r0"])


def test_robots_that_were_sent_different_models_give_no_sum():
    session = Session(6)
    total = session.unmask(session.collect(session.dealers, questions=["r3"]), session.dealers)
    assert (total != session.true_sum(session.dealers)).all()


@pytest.mark.parametrize(
    "forgery", [{"signer": Ed25519PrivateKey.generate()}, {"binding": b"other"}]
)
def test_keys_count_only_from_an_enrolled_robot_and_for_this_plan(forgery):
    members = {"a": member("a", 3), "b": member("b", 3), "c": member("c", 3, **forgery)}
    collector = Collector(shape(3), SESSION, BINDING, {name: m.keys for name, m in members.items()})
    with pytest.raises(RefusedError, match="does not verify"):
        members["a"].deal(collector.roster("a"))


def test_a_roster_smaller_than_the_plan_is_refused():
    with pytest.raises(RefusedError, match="size"):
        Session(9, no_keys=range(4))


def test_every_bit_of_a_seed_changes_its_mask():
    def mask(bits):
        apply_mask(words := np.zeros(4, "<u4"), bits.to_bytes(32), b"", add=True)
        return words.tobytes()

    assert len({mask(0), mask(1 | 1 << 32), *(mask(1 << bit) for bit in range(256))}) == 258


@given(st.binary(min_size=32, max_size=32), st.integers(1, 5))
def test_any_threshold_of_shares_gives_the_secret(secret, threshold):
    shares = shamir.split(secret, 5, threshold)
    for holders in combinations(range(5), threshold):
        assert shamir.combine(holders, shares[list(holders)]) == secret
    if threshold > 1:
        with pytest.raises(RefusedError):
            shamir.combine(tuple(range(threshold - 1)), shares[: threshold - 1])


def test_one_robots_corrupt_shares_do_not_lose_the_sum():
    session = Session(6)
    total = session.collect(session.dealers)
    total.take_shares("r0", RevealedShares(shares=np.full((6, 16), 12345, "<u4")))
    np.testing.assert_equal(
        session.unmask(total, session.dealers[1:]), session.true_sum(session.dealers)
    )
