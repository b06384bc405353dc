import numpy as np
import pytest
from flwr.app import Message, MessageType, RecordDict

from covey.client.door import Door
from covey.client.training.app import client_app
from covey.core.data.clip import Clip
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.lab.grid import in_process
from covey.privacy.dp.messages import Declined, ReadinessProbe
from covey.server.clips import data_engine, inventory
from tests.support import CONTRACT, clip_at, episode, sent, whole_chunk


def test_nothing_is_recorded_without_consent(world):
    world.work(robot := world.add_robot())
    assert robot.episodes.logs() == []


def test_nothing_leaves_a_robot_that_may_only_record(world):
    world.work(robot := world.add_robot(Purpose.RECORD), fall_at=30)
    world.next_day()
    assert (len(robot.episodes.logs()), sent(robot)) == (20, [])
    assert data_engine.usable_clips(world.fleet) == []


@pytest.mark.parametrize(
    ("purpose", "kinds"), [("clips", ["Clip"]), ("monitoring", ["Incident", "HealthReport"])]
)
def test_each_purpose_lets_out_only_its_own_kinds(world, purpose, kinds):
    world.work(robot := world.add_robot(Purpose.RECORD, Purpose(purpose)), fall_at=30)
    world.next_day()
    world.next_day()
    assert [entry["kind"] for entry in sent(robot)] == kinds


def test_later_consent_does_not_reach_back(world):
    world.work(robot := world.add_robot(Purpose.RECORD), fall_at=30)
    world.next_day()
    world.grant(robot, *Purpose)
    world.next_day()
    assert sent(robot) == []


def test_a_clip_is_short_and_holds_no_place_time_or_undeclared_channel(world):
    (robot,) = world.add_robots(1)
    world.work(robot, takeover=slice(5, 9), fall_at=30)
    world.next_day()
    (stored,) = data_engine.usable_clips(world.fleet)
    clip = inventory.read(world.fleet, stored.robot, stored.sha256)
    assert clip.header.model_dump(mode="json", exclude={"policy_sha256"}) == {
        "format": 2,
        "kind": "fall",
        "priority": "critical",
        "also": ["task_failure"],
        "event_s": 1.0,
        "event_row": 10,
        "day": "2030-01-07",
        "dated": True,
        "region": "48N 3W",
        "video_start_s": {},
        "terrain_cell_m": None,
        "terrain_s": None,
        "lines": [],
        "redaction": {"video": "none", "layers": [], "models": {}},
    }
    assert sorted(clip.channels) == ["action", "operator", "position"]
    np.testing.assert_equal(clip.channels["position"][:, 0], np.arange(20))


def test_routine_running_gives_no_clip(world):
    world.work(world.add_robots(1)[0])
    world.next_day()
    assert data_engine.usable_clips(world.fleet) == []


def test_an_undeclared_channel_or_kind_stops_at_the_door_and_at_the_server(world):
    (robot,) = world.add_robots(1)
    door, whole = Door(robot.directory, world.clock), episode(0, fall_at=30)
    leaky = Clip(clip_at(whole, 3).header, whole.channels)
    with pytest.raises(InputError, match="microphone"):
        door.send_clip(world.gateway(robot), leaky.to_bytes(), CONTRACT)
    with pytest.raises(RefusedError, match="not declared"):
        door.reply(Period.of_day(whole.header.started.date()))
    assert sent(robot) == []
    with pytest.raises(InputError, match="microphone"):
        world.gateway(robot).upload_clip(whole_chunk(leaky.to_bytes()))


def test_the_server_refuses_a_clip_from_a_robot_that_missed_a_withdrawal(world):
    (robot,) = world.add_robots(1)
    world.withdraw(robot, Purpose.CLIPS)
    clip = clip_at(episode(0, fall_at=30), 3)
    with pytest.raises(RefusedError, match="clips"):
        Door(robot.directory, world.clock).send_clip(
            world.gateway(robot), clip.to_bytes(), CONTRACT
        )


def test_a_damaged_log_does_not_stop_the_days_report(world):
    world.work(robot := world.add_robots(1)[0])
    robot.episodes.logs()[3].path.write_bytes(b"torn")
    world.next_day()
    assert sent(robot)[0]["content"]["episodes"] == 19


@pytest.mark.parametrize(("purposes", "reason"), [((), None), ((Purpose.MONITORING,), "refused")])
def test_a_reason_for_declining_needs_consent_to_monitoring(world, purposes, reason):
    reply = world.add_robot(*purposes).answer(wire.encode(ReadinessProbe()))
    assert wire.decode(reply, [Declined]).reason == reason


def test_the_text_of_an_exception_stays_on_the_robot():
    def crash(context, content):
        raise OSError("/home/owner/bedroom.mcap")

    deliver = in_process(client_app(crash))
    (reply,) = deliver([Message(RecordDict(), 2, MessageType.TRAIN)])
    assert reply.has_error()
    assert reply.error.reason is None


@pytest.mark.parametrize("missing", ["upright", "operator"])
def test_an_episode_that_cannot_show_a_fall_or_a_takeover_is_not_counted(world, missing):
    world.work(robot := world.add_robots(1)[0], 3)
    blind = episode(0, takeover=None, policy=robot.slots.active.policy_sha256)
    del blind.channels[missing]
    robot.episodes.record(blind)
    world.next_day()
    assert [
        (line["content"]["episodes"], line["content"]["successes"]) for line in sent(robot)
    ] == [(3, 3)]
