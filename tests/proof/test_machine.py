import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from covey.client.continuity import Continuity
from covey.client.storage import episodes, origins, timekeeping
from covey.client.storage.episodes import StoredEpisode
from covey.compliance.consent.uses import Uses
from covey.compliance.requests import scope
from covey.server.erasures import clock_jumps
from covey.server.runs import journal
from covey.server.service import robot_consent
from tests.proof.machine import ACTS, Machine
from tests.proof.model import ALL, CLIPS, RECORD, TRAIN
from tests.proof.walks import started, walk

QUICK = settings(max_examples=3, stateful_step_count=20, phases=[Phase.generate])
POINTS = {"ask_erasure": 18, "hold_or_release": 12}


def test_no_order_of_acts_and_crashes_uses_data_without_consent_or_brings_it_back():
    run_state_machine_as_test(Machine, settings=QUICK)


@pytest.mark.parametrize("seed", [0, 3])
def test_a_walk_through_every_rule_breaks_no_promise(seed):
    assert {name for name, _ in walk(seed)} == ACTS.keys()


def test_each_of_the_machines_checks_has_work():
    Machine.seen.clear()
    with started() as machine:
        machine.image_or_put_back(0)
        machine.clone_or_change_machines(1)
        for form in "stated", "undated", "dated":
            machine.import_a_log(0, form)
        machine.train()
        machine.use_in_a_dataset()
        machine.jump_a_robots_clock(0, 4000)
        machine.jump_the_servers_clock(4000)
        machine.wait(24)
        machine.sync(0)
        machine.hold_or_release(1)
        machine.sync(1)
        machine.check()
        machine.grant(1, ALL, crash=0)
        machine.ask_erasure(0)
        machine.image_or_put_back(0)
        machine.clone_or_change_machines(1)
        machine.restore(elsewhere=True)
    kinds = {TRAIN, CLIPS, "parts", "reports", "totals", "crashes", "restores"}
    kinds |= {"dated imports", "stated imports", "undated imports"}
    kinds |= {"erased from robot", "erased from clips", "held clips", "held episodes"}
    kinds |= {"markers on the server", "markers on a robot", "robots put back", "turns of clones"}
    kinds |= {"episodes through a jump", "clips through a jump"}
    assert not kinds - {kind for kind, count in Machine.seen.items() if count}


def giving(result):
    return lambda *_, **__: result


# What the machine must say, when a part of Covey is replaced and these acts follow.
SABOTAGE = {
    "no consent then": (StoredEpisode, "serves", giving(True), [("record_in_a_gap", 0, {TRAIN})]),
    "no consent now": (
        *(Uses, "_consented", giving(True)),
        [("withdraw", 0, {CLIPS}), ("use_in_a_dataset",)],
    ),
    "no consent from its teleoperator": (
        *(robot_consent, "_gaps_in_shifts", giving([])),
        [("tie_a_shift", 0), ("sync", 0)],
    ),
    "erased data is back": (
        *(Continuity, "owed", lambda _, orders: [new for new in orders.erasures if not new.ended]),
        [("ask_erasure", 0), *[("image_or_put_back", 0), ("sync", 0)] * 2],
    ),
    "the robot has a marker": (
        *(episodes, "remove", lambda *paths: [path.rename(f"{path}.old") for path in paths]),
        [("revoke", 0)],
    ),
    "a held episode is gone": (
        *(scope, "restraints", giving(())),
        [("hold_or_release", 0), ("hand_over", 0), ("sync", 0)],
    ),
    "a held clip is gone": (
        *(scope, "held", giving(scope.RequestScope(()))),
        [("hold_or_release", 0), ("ask_erasure", 0), ("sweep",)],
    ),
    "deleted episodes": (
        *(timekeeping, "counted_time", lambda _, now: now),
        [("jump_a_robots_clock", 0, 40)],
    ),
    "deleted rows": (clock_jumps, "notice", giving(None), [("jump_the_servers_clock", 40)]),
    "past its floor": (
        *(origins.Origins, "repeats", giving(False)),
        [("train",), ("import_again", 0, 1, 3), ("train",)],
    ),
    "too little is shown": (journal, "record", giving(None), [("train",), ("restore",)]),
}


@pytest.mark.parametrize("complaint", SABOTAGE)
def test_each_invariant_can_fail(complaint, monkeypatch):
    *replacement, acts = SABOTAGE[complaint]
    monkeypatch.setattr(*replacement)
    with pytest.raises(AssertionError, match=complaint), started() as machine:
        for name, *arguments in acts:
            getattr(machine, name)(*arguments)


@pytest.mark.parametrize("act", POINTS)
def test_a_crash_at_any_write_leaves_a_request_or_a_hold_whole_or_absent(act):
    with started() as machine:
        for point in range(POINTS[act]):
            getattr(machine, act)(0, crash=point)
            machine.the_server_shows_what_was_decided()
        machine.restore()


def test_a_key_that_a_crash_left_half_destroyed_stops_no_backup():
    with started() as machine:
        machine.withdraw(0, ALL)
        machine.sweep(crash=0)
        machine.back_up()


def test_a_gap_that_a_restore_lengthened_empties_the_outbox():
    with started() as machine:
        machine.record_in_a_gap(0, {RECORD})
        machine.restore()
        machine.record_in_a_gap(0, {RECORD})
