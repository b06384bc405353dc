from contextlib import contextmanager

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from covey.client.episodes import Log
from covey.server.subjects import Uses
from tests.proof.machine import ALL, CLIPS, RECORD, TRAIN, Machine

QUICK = settings(max_examples=8, stateful_step_count=25, phases=[Phase.generate])
POINTS = {"ask_erasure": 18, "hold_or_release": 12}


@contextmanager
def scripted():
    machine = Machine()
    try:
        yield machine
        machine.come_to_rest()
        machine.the_server_shows_what_was_decided()
        machine.erased_data_stays_gone_and_held_data_stays()
    finally:
        machine.teardown()


def test_no_order_of_acts_and_crashes_uses_data_without_consent_or_brings_it_back():
    run_state_machine_as_test(Machine, settings=QUICK)


def test_each_of_the_machines_checks_has_work():
    """Scripted, because what Hypothesis draws changes with the constants in the source."""
    Machine.seen.clear()
    with scripted() as machine:
        machine.train()
        machine.use_in_a_dataset()
        machine.wait(24)
        machine.sync(0)
        machine.reports_count_only_what_was_agreed()
        machine.grant(1, ALL, crash=0)
        machine.ask_erasure(0)
        machine.restore()
    kinds = TRAIN, CLIPS, "parts", "reports", "erased", "crashes", "restores"
    assert all(Machine.seen[each] for each in kinds), Machine.seen


def test_the_machine_finds_a_robot_that_ignores_gaps_in_consent(monkeypatch):
    monkeypatch.setattr(Log, "serves", lambda *_: True)
    until_found = settings(QUICK, max_examples=100, report_multiple_bugs=False)
    with pytest.raises(AssertionError, match="no consent then"):
        run_state_machine_as_test(Machine, settings=until_found)


def test_the_model_objects_to_a_server_that_ignores_a_withdrawal(monkeypatch):
    monkeypatch.setattr(Uses, "_consented", lambda *_: True)
    with pytest.raises(AssertionError, match="no consent now"), scripted() as machine:
        machine.withdraw(0, {CLIPS})
        machine.use_in_a_dataset()


@pytest.mark.parametrize("act", POINTS)
def test_a_crash_at_any_write_leaves_a_request_or_a_hold_whole_or_absent(act):
    with scripted() as machine:
        for point in range(POINTS[act]):
            getattr(machine, act)(0, crash=point)
            machine.the_server_shows_what_was_decided()
        machine.restore()


def test_a_key_that_a_crash_left_half_destroyed_stops_no_backup():
    with scripted() as machine:
        machine.withdraw(0, ALL)
        machine.sweep(crash=0)
        machine.back_up()


def test_a_gap_that_a_restore_lengthened_empties_the_outbox():
    with scripted() as machine:
        machine.record_in_a_gap(0, {RECORD})
        machine.restore()
        machine.record_in_a_gap(0, {RECORD})
