import base64
import io
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import pytest

from covey.core.protocol.consent import Purpose
from covey.lab.demo import serving as demo_serving
from covey.lab.demo import story
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.server import forecast, rollout, runs
from covey.server.clips import inventory
from covey.server.fleet import Fleet
from covey.server.staging import record
from covey.server.training.run_file import RunFile
from tests.live import eventually


@pytest.mark.full_size
def test_a_candidate_that_fails_its_gates_ships_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(story, "QUICK", story.Size(robots=11, episodes=1, validation=1, daily=1))
    outcome = story.demo(tmp_path, 0, quick=True)
    assert (outcome.release.version, len(outcome.rollout)) == (None, 1)
    assert len(list(tmp_path.glob("repository/*"))) == 1
    assert "Nothing shipped" in outcome.report.read_text()


@pytest.mark.full_size
def test_the_full_demo_meets_its_targets(tmp_path):
    outcome = story.demo(tmp_path, 7)  # one of the published runs
    assert outcome.success.after >= max(0.85, outcome.success.before + 0.12)
    assert outcome.success.flat_after >= 0.98
    assert dict(outcome.allowance) == {"cohort": 27, "dropouts": 9, "colluders": 2}
    assert (outcome.release.stage, outcome.bad_release.stage) == ("production", "rolled back")


@pytest.mark.real_data
def test_footage_goes_through_the_loop_and_shows_masked_in_the_report(tmp_path, monkeypatch, data):
    monkeypatch.setattr(story, "QUICK", story.Size(robots=11, episodes=1, validation=1, daily=1))
    footage = next((data / "video" / "assist_iot").rglob("*.mp4"))
    report = story.demo(tmp_path, 0, quick=True, footage=footage).report.read_text()
    shown = base64.b64decode(re.search(r'data:video/mp4;base64,([^"]+)', report)[1])
    (stored,) = tmp_path.glob("clips/robot-with-camera/*")
    assert inventory.read(Fleet(tmp_path), "robot-with-camera", stored.name).videos[0] == shown
    assert "Layers that ran: people" in report
    with av.open(io.BytesIO(shown)) as video:
        assert [stream.type for stream in video.streams] == ["video"]
        assert sum(1 for _ in video.decode()) > 50


@pytest.mark.full_size
def test_the_served_demo_trains_what_is_asked_and_rolls_it_out(tmp_path):
    fleet = VirtualFleet(tmp_path, 4, 0, 0, 1)
    for robot in fleet.robots:
        fleet.grant(robot, Purpose.TRAIN, Purpose.MONITORING)
    stop, links, server = threading.Event(), queue.Queue(), fleet.server
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(demo_serving.serve, fleet, stop, links.put)
        try:
            assert "as <b>demo</b>" in httpx.get(links.get(timeout=120), trust_env=False).text
            run = RunFile(rounds=2, episodes=2, privacy={"epsilon": 8, "mode": "local"})
            number = forecast.start(server, run).id
            eventually(lambda: serving.done() or "release 2" in runs.find(server, number).note)
            rollout.start(server, 2, approval="four robots")

            def stages():
                with server.reading() as connection:
                    return record.timeline(connection)

            eventually(lambda: serving.done() or len(stages()) > 2)
        finally:
            stop.set()
        serving.result()
    assert "on 2 robots" in stages()[2].reason
