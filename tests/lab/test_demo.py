import base64
import io
import re

import av
import pytest

from covey.lab.demo import story
from covey.server import clips
from covey.server.fleet import Fleet


def test_a_candidate_that_fails_its_gates_ships_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(story, "QUICK", story.Size(robots=11, episodes=1, validation=1, daily=1))
    outcome = story.demo(tmp_path, 0, quick=True)
    assert (outcome.release.version, len(outcome.rollout)) == (None, 1)
    assert len(list(tmp_path.glob("repository/targets/releases/*"))) == 1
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
    assert clips.read(Fleet(tmp_path), "robot-with-camera", stored.name).videos[0] == shown
    assert "Layers that ran: people" in report
    with av.open(io.BytesIO(shown)) as video:
        assert [each.type for each in video.streams] == ["video"]
        assert sum(1 for _ in video.decode()) > 50
