import json
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap.reader import make_reader
from sqlalchemy import select
from typer.testing import CliRunner

from covey.cli.logs_and_clips import clips as commands
from covey.compliance.tables.erasure import disclosures
from covey.core import signals
from covey.core.data.clip import Clip
from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError, RefusedError
from covey.core.importing import importer
from covey.core.importing.lerobot import reader as lerobot_reader
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.values import sha256
from covey.server import erasures
from covey.server.clips import data_engine, encrypted_objects, findings, inventory
from covey.server.clips.curation import catalogue, datasets, exports, ranking
from covey.server.clips.curation.catalogue import ClipFilter
from covey.server.clips.findings import ClipAnalysis
from covey.server.storage.tables.clips import clips as clips_table
from tests.support import CONTRACT, MORNING, clip_at, episode, owner

TODAY = MORNING.date()


def clip_of(seed, kind="fall", priority="critical", also=(), takeover=None):
    clip = clip_at(episode(seed, takeover=takeover), 3.0)
    changes = {"kind": kind, "priority": priority, "also": also}
    return replace(clip, header=clip.header.model_copy(update=changes))


def send(world, robot, clip):
    staged = inventory.staged(world.fleet, robot.name, data := clip.to_bytes())
    with staged as new, world.fleet.transaction() as ledger:
        inventory.store(world.fleet, ledger, robot.name, new, clip.header)
    return sha256(data)


@pytest.fixture
def sent(world):
    """Two robots, with two clips and one."""
    first, second = world.add_robots(2)
    return [send(world, robot, clip_of(at)) for at, robot in enumerate((first, first, second))]


def noted(world, kind):
    with world.fleet.transaction() as ledger:
        found = [
            (subject, *it) for subject in map(owner, world.robots) for it in ledger.about(subject)
        ]
    return [(subject, facts) for subject, _, its_kind, facts in found if its_kind == kind]


def examined(clip):
    return findings.examine(CONTRACT, None, None, clip.to_bytes())


@pytest.mark.parametrize(
    ("given", "tags"),
    [
        ({"kind": "fall", "also": ("near_fall",)}, ("failure",)),
        ({"kind": "near_fall"}, ("struggled", "near-fall")),
        ({"kind": "intervention", "takeover": slice(30, 35)}, ("struggled", "corrected")),
        ({"kind": "intervention", "also": ("task_failure",)}, ("failure",)),
        ({"kind": "anomaly"}, ()),
    ],
)
def test_tags_follow_from_what_happened(given, tags):
    assert examined(clip_of(0, **given)).tags == tags


def test_a_clip_that_cannot_teach_is_flagged():
    clip = clip_of(0)
    frozen = {"position": 0 * clip.channels["position"]}
    narrow = {ACTION: clip.channels[ACTION][:, :1]}
    assert [
        examined(replace(clip, channels=channels)).flag
        for channels in (clip.channels, {}, clip.channels | frozen, clip.channels | narrow)
    ] == [None, "no-controls", "frozen", "unreadable"]
    assert findings.examine(CONTRACT, None, None, b"no clip").flag == "unreadable"


@pytest.mark.parametrize("name", [ACTION, OBSERVATION])
def test_a_clip_whose_labels_would_wreck_a_network_is_flagged(name):
    channels = [
        *(channel.model_dump() for channel in CONTRACT.clip_channels),
        {"name": OBSERVATION},
    ]
    contract = PolicyContract.model_validate(CONTRACT.model_dump() | {"clip_channels": channels})
    clip = clip_at(episode(0), 3.0, contract)
    values = clip.channels[name]
    spoilt = [replace(clip, channels=clip.channels | {name: v}) for v in (values, values + 1e30)]
    flags = [findings.examine(contract, None, None, clip.to_bytes()).flag for clip in spoilt]
    assert flags == [None, "absurd"]


def restrict(world):
    with world.fleet.transaction() as ledger:
        ledger.connection.execute(clips_table.update().values(restricted=True))


def test_nothing_is_kept_of_a_clip_that_is_restricted_while_it_is_examined(world, sent):
    def restricting(work, items):
        restrict(world)
        return map(work, items)

    data_engine.fit_new_clips(world.fleet, map_=restricting)
    assert world.fleet.store.keys("findings") == noted(world, "clip.examined") == []


def test_an_export_is_dropped_if_a_clip_is_restricted_meanwhile(world, sent, tmp_path):
    datasets.build(world.fleet, "all")
    options = {"recipient": "lab", "by": "me", "progress": lambda *_: restrict(world)}
    with pytest.raises(RefusedError, match="restricted"):
        datasets.export(world.fleet, "all", tmp_path / "out/all", "parquet", **options)
    assert list((tmp_path / "out").iterdir()) == []


def test_lerobot_refuses_clips_of_two_widths(world, sent, tmp_path):
    clip = clip_of(9)
    wider = {"position": np.tile(clip.channels["position"], 2)}
    send(world, world.robots[0], replace(clip, channels=clip.channels | wider))
    datasets.build(world.fleet, "all")
    with pytest.raises(RefusedError, match="another width"):
        datasets.export(world.fleet, "all", tmp_path / "out", "lerobot", recipient="lab", by="me")


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_the_same_motion_in_other_bytes_is_a_duplicate(seed):
    clip = clip_of(seed)
    rounded = {name: values.astype(np.float16) for name, values in clip.channels.items()}
    others = [
        clip_of(seed + 1),
        clip_at(episode(seed), 3.0),
        replace(clip, channels=rounded),
        replace(clip, header=clip.header.model_copy(update={"kind": "other", "event_row": 5})),
        Clip(
            clip.header.model_copy(update={"event_row": clip.header.event_row - 3}),
            {name: values[3:-2] for name, values in clip.channels.items()},
        ),
    ]
    assert ranking.duplicates([*map(examined, [clip, *others])]) == {2: 0, 3: 0, 4: 0, 5: 0}


@pytest.mark.both_stores
def test_erasing_a_clip_leaves_its_duplicate_as_the_original(world):
    first, second = world.add_robots(2)
    name = send(world, first, clip_of(0))
    send(world, second, clip_of(0))
    assert data_engine.fit_new_clips(world.fleet) == 2
    assert [clip.duplicate_of for clip in catalogue.listed(world.fleet).clips] == [None, name]
    with pytest.raises(InputError, match="name one of robot-0/"):
        catalogue.show(world.fleet, name, "me")
    erasures.request(world.fleet, owner(first))
    erasures.run(world.fleet)
    (left,) = catalogue.listed(world.fleet).clips
    assert (left.robot, left.is_trainable) == (second.name, True)
    assert world.fleet.store.keys("findings") == [f"findings/{second.name}/{name}"]
    assert data_engine.fit_new_clips(world.fleet) == 0


def seen(site="a", days_ago=30, **changes):
    fields = {"kind": "fall", "priority": "high", "flag": None, "tags": ("struggled",)}
    finding = ClipAnalysis(**fields | {"features": {"x": 0}} | changes)
    return ranking.ExaminedClip(site, TODAY - timedelta(days_ago), finding)


@pytest.mark.parametrize(
    "clip",
    [
        seen(tags=("failure",)),
        seen(features={"x": 5}),
        seen(kind="everywhere"),
        seen(days_ago=1, ground=("low friction",)),
    ],
)
def test_severity_novelty_spread_and_a_new_kind_each_raise_a_rank(clip):
    fleet = [seen(), seen(), seen(), seen("b", kind="everywhere"), seen(days_ago=1), clip]
    *_, ordinary, raised = ranking.rank(fleet, TODAY)
    assert raised.score > ordinary.score + 0.1


def test_ground_and_kinds_of_failure_stop_being_new():
    fleet = [seen(days_ago=days, ground=("rough",)) for days in (9, 8, 1)]
    ranks = ranking.rank(fleet, TODAY)
    assert [("novel-terrain" in rank.tags, rank.is_new) for rank in ranks] == [
        (True, False),
        (True, False),
        (False, False),
    ]


@pytest.mark.both_stores
def test_a_dataset_has_a_new_version_only_when_its_content_changes(world, sent):
    send(world, world.robots[0], replace(clip_of(7), channels={}))
    first = datasets.build(world.fleet, "falls")
    assert (first.version, first.parts, first.steps) == (1, 3, 60)
    assert datasets.build(world.fleet, "falls") == first
    send(world, world.robots[0], clip_of(8, "near_fall", "normal"))
    assert (
        datasets.build(world.fleet, "other", ClipFilter(tags=("failure",))).digest == first.digest
    )
    assert datasets.build(world.fleet, "falls").version == 2
    assert {part.clip for part in datasets.show(world.fleet, "falls@1").parts} == set(sent)
    assert len(world.fleet.store.keys("datasets")) == len(world.fleet.store.keys("cold/clips")) == 4
    assert len(world.fleet.store.keys("clips")) == 1
    for name in "falls@3", "falls@", "nothing", "a\0b":
        with pytest.raises(InputError, match="no dataset"):
            datasets.show(world.fleet, name)


@pytest.mark.both_stores
def test_erasure_takes_a_persons_parts_and_the_version_says_so(world, sent, tmp_path):
    built = datasets.build(world.fleet, "falls")
    erasures.request(world.fleet, owner(world.robots[0]))
    erasures.run(world.fleet)
    made = datasets.export(world.fleet, "falls", tmp_path / "out", "parquet", recipient="a", by="b")
    (part,) = made.parts
    assert (made.dataset.lost, made.dataset.digest, part.clip) == (2, built.digest, sent[2])
    assert world.fleet.store.keys("datasets") == [f"datasets/{part.sha256}"]
    assert sha256((tmp_path / "out" / f"{part.sha256}.parquet").read_bytes()) == part.sha256
    assert len(pq.read_table(tmp_path / "out")) == 20
    assert datasets.build(world.fleet, "falls").version == 2


@pytest.mark.parametrize("cause", ["withdrawn", "restricted"])
def test_a_clip_that_may_not_be_used_is_in_no_view_or_export(world, sent, tmp_path, cause):
    fleet = world.fleet
    datasets.build(fleet, "falls")
    if cause == "withdrawn":
        world.withdraw(world.robots[0], Purpose.CLIPS)
    else:
        with fleet.transaction() as ledger:
            theirs = clips_table.update().filter_by(robot="robot-0")
            ledger.connection.execute(theirs.values(restricted=True))
    assert [clip.sha256 for clip in catalogue.listed(fleet).clips] == sent[2:]
    with pytest.raises(InputError, match="may be used"):
        catalogue.export(fleet, sent[0], tmp_path / "clip", "a", "b")
    with pytest.raises(RefusedError), fleet.transaction() as ledger:
        data_engine.require_usable(fleet, ledger, [encrypted_objects.ClipId("robot-0", sent[0])])
    made = datasets.export(fleet, "falls", tmp_path / "out", "lerobot", recipient="a", by="b")
    assert (made.withheld, len(lerobot_reader.read_dataset(tmp_path / "out").episodes)) == (2, 1)


@pytest.mark.both_stores
def test_views_and_exports_enter_the_ledger_with_who_made_them(world, sent, tmp_path):
    data_engine.fit_new_clips(world.fleet)
    assert catalogue.show(world.fleet, sent[2][:8], "viewer").steps == 20
    catalogue.export(world.fleet, sent[0], out := tmp_path / "clip.zip", "a lab", "sender")
    assert sha256(out.read_bytes()) == sent[0]
    for path, recipient in (out, "a lab"), (tmp_path / "new", ""):
        with pytest.raises(InputError):
            catalogue.export(world.fleet, sent[0], path, recipient, "sender")
    assert not (tmp_path / "new").exists()
    assert [(who, it["by"]) for who, it in noted(world, "clip.viewed")] == [("owner-1", "viewer")]
    assert [(who, it["by"]) for who, it in noted(world, "clip.exported")] == [("owner-0", "sender")]
    with world.fleet.reading() as connection:
        assert connection.scalars(select(disclosures.c.recipient)).all() == ["a lab"]


def actions_of(world, made):
    return [
        inventory.read(world.fleet, part.robot, part.clip).channels[ACTION] for part in made.parts
    ]


def test_a_lerobot_export_reads_back(world, sent, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "_EPISODES_A_FILE", 2)
    datasets.build(world.fleet, "falls")
    made = datasets.export(
        world.fleet, "falls", out := tmp_path / "x", "lerobot", recipient="a", by="b"
    )
    read, actions = lerobot_reader.read_dataset(out), actions_of(world, made)
    assert (read.warnings, read.control_hz, read.action_names) == ([], 10, ["left", "right"])
    np.testing.assert_array_equal(
        [made.channels[ACTION] for made in read.episodes.values()], actions
    )
    stats = json.loads((out / "meta/stats.json").read_text())[ACTION]
    assert stats["std"] == pytest.approx(np.concatenate(actions).std(axis=0), rel=1e-5)
    listed = pq.read_table(out / "meta/episodes").to_pydict()
    assert (listed["dataset_to_index"], listed["data/file_index"]) == ([20, 40, 60], [0, 0, 1])
    assert len(noted(world, "clip.exported")) == 3


def test_an_mcap_export_reads_back(world, sent, tmp_path):
    datasets.build(world.fleet, "falls")
    made = datasets.export(
        world.fleet, "falls", out := tmp_path / "x.mcap", "mcap", recipient="a", by="b"
    )
    with out.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert len(list(reader.iter_messages(["/covey/action"]))) == 60
        assert [attachment.data for attachment in reader.iter_attachments()] == [made.to_json()]
    with importer.opened(out) as (log, *_):
        found = signals.read(log, ACTION).values
    np.testing.assert_array_equal(found, np.concatenate(actions_of(world, made)))


def test_the_commands_print_json_and_tables(embedded, tmp_path, monkeypatch):
    (robot,) = embedded.add_robots(1)
    name = send(embedded, robot, clip_of(0))
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: embedded.clock)
    (app := typer.Typer()).add_typer(commands.app, name="clips")
    app.add_typer(commands.dataset_app, name="dataset")

    def run(*words):
        given = [*map(str, words), "--fleet", str(embedded.fleet.path)]
        return CliRunner().invoke(app, given, catch_exceptions=False).stdout

    assert json.loads(run("clips", "list", "--json"))["unexamined"] == 1
    assert json.loads(run("dataset", "build", "all", "--json"))["parts"] == 1
    for words in ("clips", "list"), ("clips", "show", name[:6]), ("dataset", "show", "all"):
        assert name[:12] in run(*words)
        assert name in json.dumps(json.loads(run(*words, "--json")))
    assert "all@1" in run("dataset", "list")
    for group, what in ("clips", name), ("dataset", "all@1"):
        run(group, "export", what, "--out", tmp_path / group, "--recipient", "a lab")
        assert (tmp_path / group).exists()
    with pytest.raises(InputError, match="no site 'mars'"):
        run("clips", "list", "--site", "mars")
