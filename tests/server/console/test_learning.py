import json
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from covey.client.settings.floor import Floor
from covey.core.data.clip import Redaction, TranscriptLine
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.server import candidates, dossiers, runs
from covey.server.api.operation import API
from covey.server.api.operations.evidence import DossierExport
from covey.server.clips import data_engine
from covey.server.console.learning.plots import Series, plot
from covey.server.console.serving import serving
from covey.server.settings.console import Console
from covey.server.settings.rollout import Stage
from covey.server.staging import production
from tests.live import free_ports
from tests.privacy.redaction.video_support import encode
from tests.server.clips.test_curation import clip_of, noted, send
from tests.server.console.support import HOSTILE, Site
from tests.server.dossiers.test_dossiers import walkers  # noqa: F401
from tests.server.rollout.test_rollout import field, original  # noqa: F401
from tests.server.runs.test_runs import busy
from tests.simulation import policies
from tests.simulation.clips import clips_in

# ruff: noqa: F811


def listening(fleet, **more):
    console = Console(listen=f"127.0.0.1:{free_ports(1)[0]}", **more)
    fleet.settings = fleet.settings.model_copy(update={"console": console})
    return serving(fleet)


def filmed(tmp_path, clip):
    frames = [
        SimpleNamespace(time_s=at / 30, pixels=np.full((96, 160, 3), 4 * at, np.uint8))
        for at in range(60)
    ]
    video = encode(tmp_path / "camera.mp4", frames).read_bytes()
    said = {
        "lines": (TranscriptLine(time_s=1, source="marker", text=HOSTILE),),
        "video_start_s": {0: 0},
    }
    said["redaction"] = Redaction(video="masked", layers=("people",))
    return replace(clip, header=clip.header.model_copy(update=said), videos={0: video})


@pytest.mark.parametrize("points", [[(1, 0)], [(0, -1e38), (1e38, 1e38)], [(1, 2), (2, 3), (3, 1)]])
def test_a_plot_is_drawn_without_the_css_that_the_console_blocks(points):
    series = [Series("Run 1", "#0072b2", points, piece=2), Series("Run 2", "#d55e00", [])]
    drawn = plot("Loss", "Steps", series, whole=True, floor=True)
    assert drawn.series == series[:1] and "style" not in drawn.svg
    assert ElementTree.fromstring(drawn.svg).find(".//*[@stroke='#0072b2']") is not None
    assert ">Steps</text>" in drawn.svg
    assert plot("Loss", "Steps", series[1:]) is None


def test_the_form_starts_only_the_run_whose_cost_it_showed(world, site):
    world.add_robots(2)
    engineer, text = site.user("engineer"), "rounds = 9\n[privacy]\nepsilon = 4\nmode = 'local'"
    for typed, fault in (
        ({"text": "rounds ="}, "not TOML"),
        ({"text": "privacy = 3\nround = 1"}, "round: Extra"),
        ({"epsilon": "nan"}, "finite"),
        ({"sites": "nowhere"}, "no site"),
        ({"start": "7"}, "no run 7"),
    ):
        reply = engineer.submit("/runs/new", **typed)
        assert reply.status_code == 400 and fault in reply.text, typed
    assert "Start this run" not in engineer.submit("/runs/new").text  # too few for a secure sum
    page = engineer.submit("/runs/new", text=text, epsilon="2").text
    assert "Epsilon 2, delta" in page and "robot-0, robot-1" in page
    shown = page.partition('name="shown" value="')[2][:64]
    assert "has changed" in engineer.submit("/runs/new", text=text, epsilon="3", shown=shown).text
    assert runs.listed(world.fleet) == []
    engineer.submit("/runs/new", text=text, epsilon="2", shown=shown)
    (run,) = engineer.get(f"{API}/runs", params={"q": "QUEUED"}).json()["items"]
    assert (run["rounds"], run["settings"]["privacy"]["epsilon"]) == (9, 2)
    assert run.pop("composed_privacy")["runs"] == 0
    assert run == runs.find(world.fleet, 1).summary()
    assert engineer.get(f"{API}/runs", params={"q": "%"}).json()["total"] == 0
    assert "/api/v1/runs/start" in engineer.get("/api/openapi.json").json()["paths"]
    assert "/runs/forecast" in engineer.get("/api").text


@pytest.mark.both_stores
def test_each_view_of_a_clip_enters_the_ledger_and_ends_with_consent(world, site, tmp_path):
    (robot,), clip = world.add_robots(1), filmed(tmp_path, clip_of(0))
    name, viewer = {"name": send(world, robot, clip)}, site.user("clip-viewer")
    data_engine.fit_new_clips(world.fleet)
    listed = site.user("engineer").get(f"{API}/clips", params={"tag": "failure", "since": ""})
    assert listed.json()["total"] == 1 and "alert" not in listed.text
    assert noted(world, "clip.viewed") == []
    assert viewer.get(f"{API}/clip", params=name).json()["header"]["lines"][0]["text"] == HOSTILE
    part = viewer.get("/clip/video", params=name | {"camera": 0}, headers={"range": "bytes=4-9"})
    assert (part.status_code, part.content) == (206, clip.videos[0][4:10])
    assert [facts["by"] for _, facts in noted(world, "clip.viewed")] == ["clip-viewer"] * 2
    world.withdraw(robot, Purpose.CLIPS)
    assert viewer.get(f"{API}/clip", params=name).status_code == 400
    assert viewer.get("/clip/video", params=name | {"camera": 0}).status_code == 400


def test_an_approval_is_for_the_stage_that_was_seen_and_in_the_users_own_name(field):
    field.start()
    seen = field.trial.step.id
    assert field.day().stage is Stage.BETA
    engineer = Site(field.fleet).user("engineer")
    assert "in beta by now" in engineer.submit("/rollout/approve", step=seen).json()["error"]
    assert engineer.post(f"{API}/rollout/pause", json={"by": "another"}).status_code == 400
    assert engineer.post(f"{API}/rollout/pause", json={}).status_code == 200
    assert [(act.kind, act.by) for act in field.trial.acts] == [("paused", "engineer")]


@pytest.mark.browser
def test_an_engineer_trains_compares_and_rolls_out(field, browse):
    fleet, world = field.fleet, field.world
    with listening(fleet):
        tab = browse(fleet, "engineer")
        tab.sees("No runs yet")
        robots = busy(world, 2, site=HOSTILE, floor=Floor(modes=("none",)))
        for robot in robots:
            world.work(robot, 4, takeover=slice(None))  # so that enough are held out to show a gain
        for number in 1, 2:
            tab.page.goto("/runs/new")
            tab.fill("Rounds", 2 + number)
            tab.fill("Run file", "privacy = false\nepisodes = 3\nheld_out = 5")
            tab.fill("Only these sites", HOSTILE)
            tab.press("Show cost and robots")
            tab.sees("robot-8, robot-9")
            tab.look("new-run")
            tab.press("Start this run")
            tab.sees(f"Run {number} was started")
            tab.press("Stop")
            tab.sees("told to stop")
            tab.press("Resume")
            tab.sees("It was resumed")
            in_process.train(fleet, robots, runs.find(fleet, number))
            candidates.validate(fleet, number)
            tab.sees(f"{2 + number} of {2 + number}")  # with no reload
            tab.sees(f"covey release create {number}")
        tab.look("run")
        tab.follow("Runs")
        for number in 1, 2:
            tab.page.get_by_label(f"Compare run {number}").check()
        tab.press("Compare ticked runs")
        tab.sees("Held-out loss")
        assert tab.page.locator("td code").all_inner_texts() == ["rounds"]
        tab.look("compare")

        for robot in robots:
            world.withdraw(robot, Purpose.MONITORING)
        field.release()
        tab.follow("Releases")
        tab.look("releases")
        tab.follow("Roll out")
        tab.sees("Chance to pass")
        tab.look("start")
        tab.press("Start rollout")
        tab.sees("A day's work under the new policy")
        tab.fill("Reason", HOSTILE)
        tab.press("Pause")
        tab.sees(f"by engineer: {HOSTILE}")
        assert field.day().stage is Stage.CANARY
        tab.signed_in("engineer").follow("Rollout")  # a day has passed
        tab.sees("Days of reports")
        tab.look("rollout")
        for waived in "evidence", "missing":
            tab.page.get_by_label(waived).first.check()
        tab.press("Approve")
        tab.sees("A waiver needs a reason")
        tab.fill("Reason", "a rehearsal")
        tab.press("Approve")
        tab.sees("It still needs to be resumed.")
        tab.press("Resume")
        tab.sees("Resumed. Release 2 is in beta")
        tab.sees("+5.0")
        tab.page.get_by_text("Roll back release 2").click()
        tab.press("Roll back")
        tab.sees("Release 2 is rolled back")
        assert field.on(2) == [] and production.production_version(fleet) == 1


@pytest.mark.browser
def test_an_engineer_opens_clips_builds_a_dataset_and_reads_a_dossier(
    walkers, quadruped, browse, tmp_path
):
    fleet = walkers.fleet
    with scratch_writes(), listening(fleet):
        record = dossiers.validate(fleet, policies.teleoperator(quadruped), episodes=2)
        replayed = dossiers.read(fleet, record.validation).dossier.from_clips.replayed[0].clip
        (walked,) = clips_in(quadruped, [{}], seed=0)
        send(walkers, walkers.add_robot(*Purpose, site=HOSTILE), filmed(tmp_path, walked))
        tab = browse(fleet, "engineer", "clip-viewer")
        tab.follow("Clips")
        tab.sees("Not yet examined")
        tab.follow("Datasets")
        tab.fill("Dataset's name", "ice")
        tab.press("Build")
        tab.sees("ice@1 is ready")
        tab.look("dataset")
        tab.follow("Clips")
        tab.look("clips")
        tab.press(f"Open {replayed[:12]}")
        tab.sees("Nominal physics")
        tab.sees("friction")
        tab.follow("Clips")
        tab.page.get_by_role("row").filter(has_text=HOSTILE).get_by_role("button").click()
        tab.sees("Words, scrubbed")
        tab.page.evaluate("document.querySelector('video').play()")
        assert tab.page.evaluate("document.querySelector('video').videoWidth") == 160
        tab.look("clip")

        tab.follow("Releases")
        tab.follow("Dossiers")
        tab.follow("Dossier 1")
        body = tab.page.frame_locator("iframe").locator("body")
        body.get_by_text(record.validation.gates[0].detail).first.wait_for()
        assert replayed[:8] not in body.inner_text()
        tab.look("dossier")
        tab.press("Open with its clips")
        tab.page.get_by_text(replayed[:8]).first.wait_for()
    views = [facts for _, facts in noted(walkers, "clip.viewed") if facts.get("as") == "dossier"]
    assert [(view["clip"], view["by"]) for view in views] == [(replayed, "engineer+clip-viewer")]
    site, number = Site(fleet), {"id": record.id}
    assert site.user("clip-viewer").get(f"{API}/clip/dossier", params=number).status_code == 403
    assert site.user("clip-viewer").submit("/clip/dossier", dossier=record.id).status_code == 403
    reply = site.user("engineer").get(f"{API}/dossiers/export", params=number)
    rest = DossierExport.model_validate_json(reply.content)
    assert json.loads(rest.stored)["from_clips"] is rest.salt is None
