"""Erasures, holds and consent go by the time that an item covers, and unknown is any time."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.demonstrations import store_demonstrations
from covey.compliance.requests import disclosures, filing, holds, scope
from covey.core.data.clip import Clip
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import UNKNOWN_DAY, CheckIn, Period
from covey.core.protocol.grants import Gap
from covey.server import erasures, membership, subjects
from covey.server.alerts import notifications
from covey.server.clips import data_engine, encrypted_objects, recipients
from covey.server.clips.encrypted_objects import ClipId
from covey.server.erasures import clock_jumps
from tests.server.erasures.support import carried_out, clips_of, fall_at, hold, hours, rows
from tests.support import (
    CONTRACT,
    MORNING,
    clip_at,
    demonstration,
    episode,
    fall_clip,
    owner,
    whole_chunk,
)

MIDNIGHT = MORNING + timedelta(hours=16)
TRAIN, STATISTICS = Purpose.TRAIN, Purpose.STATISTICS


def send_as_the_first_release(world, robot, seed=0):
    clip = Clip.checked(fall_clip(seed), CONTRACT)
    header = clip.header.model_copy(update={"format": 1, "dated": False})
    world.gateway(robot).upload_clip(chunk := whole_chunk(replace(clip, header=header).to_bytes()))
    return ClipId(robot.name, chunk.sha256)


def test_only_an_unknown_time_overlaps_every_period():
    for unknown in (
        Period.of_day(UNKNOWN_DAY),
        Period.of_seconds(0, 2e9),
        Period.of_seconds(2e9, 1e18),
    ):
        assert unknown == Period()
    assert hours(1, 2).touches(UNKNOWN_DAY)
    assert [hours(15, 16).touches(MORNING.date() + timedelta(n)) for n in (-1, 0, 1, 2)] == [
        False,
        True,
        True,
        False,
    ]


@given(st.integers(0, 49), st.integers(1, 49))
def test_a_clip_lies_wholly_in_the_day_of_its_event(event_step, steps_before_midnight):
    started = MIDNIGHT - timedelta(seconds=steps_before_midnight / 10 - 0.05)
    clip = clip_at(episode(0, started=started), event_step / 10)
    day = (started + timedelta(seconds=event_step / 10)).date()
    first, last = Period.of_seconds(clip.taken_s[0] + 1e-3, clip.taken_s[1]).model_dump().values()
    assert clip.header.covers == first.date() == last.date() == day
    assert Clip.checked(clip.to_bytes(), CONTRACT).header == clip.header


def test_a_clip_of_the_first_release_may_be_from_any_day(embedded):
    robot = embedded.add_robot(*Purpose)
    fall_at(embedded, robot, 1)
    [dated], doubtful = clips_of(embedded, robot), send_as_the_first_release(embedded, robot)
    with embedded.fleet.transaction() as ledger:
        recipients.record(ledger, "Vendor", [doubtful])
    embedded.clock.sleep(3 * 86_400)
    placed = hold(embedded, site="home", within=hours(40, 41))
    assert clips_of(embedded, robot, restricted=True) == {doubtful}
    holds.release(embedded.fleet, placed.id, "settled")

    request = erasures.request(embedded.fleet, "visitor", site="home", visit=hours(40, 41))
    assert carried_out(embedded, request).status == "completed"
    assert clips_of(embedded, robot) == {dated}
    with embedded.fleet.reading() as connection:
        spans = scope.of_site(connection, "home", hours(40, 41))
        assert [recipient.name for recipient in disclosures.recipients(connection, spans)] == [
            "Vendor"
        ]


def test_a_clip_of_unknown_time_may_show_any_shift(embedded):
    robot = embedded.add_robot(*Purpose)
    send_as_the_first_release(embedded, robot)
    filing.tie(embedded.fleet, "driver", [robot.name], hours(40, 41))
    subjects.withdraw(embedded.fleet, "driver", [Purpose.CLIPS])
    assert data_engine.usable_clips(embedded.fleet) == []
    with pytest.raises(InputError, match="has not consented"):
        send_as_the_first_release(embedded, robot, seed=1)


def test_what_a_hold_keeps_is_counted_in_every_store(embedded):
    robot = embedded.add_robot(*Purpose)
    fall_at(embedded, robot, 1, 30)
    stores = "what was found in clips", "parts of datasets", "dossiers"
    for clip in clips_of(embedded, robot):
        for kind in "findings", "datasets", "dossiers":
            staged = encrypted_objects.staged(embedded.fleet, f"{kind}/{clip.sha256}", b"made")
            with staged as new, embedded.fleet.transaction() as ledger:
                encrypted_objects.keep(embedded.fleet, ledger.connection, new, [clip])
    hold(embedded, subject=owner(robot), within=hours(0, 2))
    request = carried_out(embedded, erasures.request(embedded.fleet, owner(robot)))
    assert {(request.stores[name].erased, request.stores[name].held) for name in stores} == {(1, 1)}


def test_a_teleoperator_is_trained_on_only_with_their_consent(embedded):
    robot = embedded.add_robot(*Purpose)

    def usable(purpose):
        embedded.sync()
        return [log.number for log in robot.episodes.usable_logs(purpose)]

    def work_for_an_hour():
        embedded.clock.sleep(1800)
        embedded.work(robot, 1)
        embedded.clock.sleep(1800 - 11)

    filing.tie(embedded.fleet, "driver", [robot.name], hours(1, 4))
    for _ in range(2):
        work_for_an_hour()
    assert usable(TRAIN) == usable(STATISTICS) == [1]
    subjects.grant(embedded.fleet, "driver", [TRAIN])
    assert (usable(TRAIN), usable(STATISTICS)) == ([1, 2], [1])
    subjects.withdraw(embedded.fleet, "driver", [TRAIN])
    work_for_an_hour()
    assert usable(TRAIN) == [1]
    subjects.grant(embedded.fleet, "driver", [TRAIN])
    work_for_an_hour()
    assert usable(TRAIN) == [1, 2, 4]
    assert Gap(purpose=TRAIN, **dict(hours(2, 3))) in robot.directory.state.gaps


@pytest.mark.parametrize(
    ("days", "withdraws", "held", "kept"),
    [
        (13, False, False, True),
        (14, False, False, False),
        (0, True, False, False),
        (200, True, True, True),
    ],
)
def test_hours_of_readiness_go_without_another_check_in(embedded, days, withdraws, held, kept):
    robot = embedded.add_robot(*Purpose)
    embedded.gateway(robot).check_in(CheckIn(ready=True, budget_tenths=7))
    if held:
        hold(embedded, site="home")
    if withdraws:
        embedded.withdraw(robot, *Purpose)
    embedded.clock.sleep(days * 86_400)
    erasures.run(embedded.fleet)
    [row] = rows(embedded, "check_ins")
    assert (bool(row.ready_hours), row.budget_tenths) == (kept, 7 if kept else None)


def test_a_jump_of_the_servers_clock_deletes_nothing_for_a_week(embedded, monkeypatch):
    robot, year_s = embedded.add_robot(*Purpose), 365 * 86_400
    fall_at(embedded, robot, 1)
    later_s = clock_jumps.boot_time_s() + year_s
    monkeypatch.setattr(clock_jumps, "_seen", dict(clock_jumps._seen))
    monkeypatch.setattr(clock_jumps, "boot_time_s", lambda: later_s)
    left = []
    for seconds in year_s, 6 * 86_400, 86_400:
        embedded.clock.sleep(seconds)
        erasures.run(embedded.fleet)
        left.append(len(clips_of(embedded, robot)))
    assert left == [1, 1, 0]
    with embedded.fleet.reading() as connection:
        assert [alert.kind for alert in notifications.listed(connection)].count("clock.jumped") == 1


def test_a_log_from_before_a_handover_is_not_imported_under_the_new_owners_consent(embedded):
    robot = embedded.add_robot(*Purpose)
    embedded.clock.sleep(2 * 3600)
    membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    subjects.grant(embedded.fleet, "buyer", list(Purpose))
    embedded.next_day()
    undated = [demonstration(0, started=datetime.fromtimestamp(0, UTC))]
    with pytest.raises(InputError, match="subjects changed"):
        store_demonstrations(robot.directory, undated, embedded.clock, period=hours(1, 3))
    assert store_demonstrations(robot.directory, undated, embedded.clock, period=hours(3, 4)) == 1


def test_a_waiting_clip_of_a_held_time_is_sent_only_after_the_release(embedded):
    robot = embedded.add_robot(*Purpose, a_day=2)
    for _ in range(2):
        embedded.clock.sleep(3600)
        embedded.work(robot, 1, fall_at=30)
    held = hold(embedded, robots=[robot.name], within=hours(0.5, 1.5))
    embedded.sync()
    assert (len(clips_of(embedded, robot)), robot.outbox.backlog().items) == (1, 1)
    holds.release(embedded.fleet, held.id, "settled")
    embedded.sync()
    assert len(clips_of(embedded, robot)) == 2
