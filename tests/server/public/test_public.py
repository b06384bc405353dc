"""Public datasets: their use, their ranges, and the lineage that erasure follows."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from sqlalchemy import select

from covey.client.control import Controller
from covey.compliance.reports import processing
from covey.compliance.requests import filing, holds
from covey.core.episode import ACTION, OBSERVATION, EpisodeHeader, unpack
from covey.core.errors import InputError, RefusedError
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.spec import Policy
from covey.core.protocol.consent import Purpose
from covey.core.runtime import PolicyRuntime
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import backup, erasures, releases, retraining, rollout, subjects
from covey.server.clips import encrypted_objects
from covey.server.fleet import Fleet
from covey.server.founding import create_fleet
from covey.server.public import catalogue, datasets, lineage, ranges, refitting
from covey.server.releases.preparation import for_fleet
from covey.server.rights import certificates, exports, profile
from covey.server.settings import FleetSettings
from covey.server.storage import erasure_rules
from covey.server.storage.tables.public import policy_episodes
from covey.server.storage.vault import ErasedError
from covey.server.training.run_file import RunFile
from tests.server.erasures.support import hold, swept
from tests.support import CONTRACT, LINEAR, MORNING, TRUTH, World, back_up, episode, toy_policy

ADAS = [episode(seed) for seed in range(3)]
BOS = [episode(seed) for seed in range(3, 5)]
RUN = RunFile(rounds=1, episodes=1, privacy={"epsilon": 2, "mode": "local"})


class AdasWorld(World):
    """A fleet whose first policy was fitted to Ada's demonstrations."""

    def __init__(self, path, **settings):
        self.clock, self.robots = SimulatedClock(MORNING), []
        dataset = datasets.prepare(ADAS, CONTRACT, name="first", subjects=["ada"])
        self.onnx = to_onnx(ranges.limited_to(Policy(CONTRACT, LINEAR, TRUTH), ADAS))
        settings = FleetSettings(name="test", hardware=("toy",), **settings)
        self.fleet = create_fleet(path, settings, self.onnx, self.clock, dataset=dataset)


@pytest.fixture
def adas(tmp_path):
    with scratch_writes():
        yield AdasWorld(tmp_path / "fleet")


def ids(episodes):
    return [episode.id for episode in episodes]


def in_use(fleet):
    return ids(datasets.usable(fleet).train)


def held(fleet):
    with fleet.reading() as connection:
        return catalogue.listed(connection)


def reached(fleet, subject):
    found = profile.of(fleet, subject).models.releases
    return {release.version: release.by_public_episodes for release in found}


def release(fleet, onnx):
    return releases.create(fleet, for_fleet(fleet, onnx, "it"), None, override="a toy")


def roll_out(world, version):
    step = rollout.start(world.fleet, version, approval="a toy")
    while not step.settled:
        world.sync()
        for robot in world.robots:
            world.work(robot, 5)
        world.next_day()
        step = rollout.advance(world.fleet)


def test_a_test_set_is_held_apart_and_shapes_nothing(adas):
    fleet = adas.fleet
    datasets.add(fleet, BOS, subjects=["bo"], test=True)
    usable = datasets.usable(fleet)
    assert (ids(usable.train), ids(usable.test)) == (ids(ADAS), ids(BOS))
    assert release(fleet, toy_policy(2)).certified == ranges.input_range(CONTRACT, ADAS)
    assert reached(fleet, "bo") == {}


def test_no_episode_is_held_twice_or_tests_a_policy_that_it_shaped(adas):
    with pytest.raises(InputError, match="already holds episode 1, in first"):
        datasets.add(adas.fleet, [BOS[0], ADAS[0]], test=True)
    assert datasets.remove(adas.fleet, "first") == 3
    with pytest.raises(InputError, match="episode 1 went into a policy"):
        datasets.add(adas.fleet, [BOS[0], ADAS[0]], test=True)
    assert held(adas.fleet) == []
    with adas.fleet.reading() as connection:
        uses = select(policy_episodes.c.episode).filter_by(
            role="fitted", policy_sha256=sha256(adas.onnx)
        )
        assert set(connection.scalars(uses)) == set(ids(ADAS))


@pytest.mark.parametrize(
    ("channel", "values", "fault"),
    [
        (OBSERVATION, np.zeros((50, 4)), "needs 3 values"),
        (ACTION, np.full((50, 2), np.nan), "not all finite"),
    ],
)
def test_an_episode_that_does_not_fit_is_refused(channel, values, fault):
    bad = replace(BOS[0], channels={**BOS[0].channels, channel: values})
    with pytest.raises(InputError, match=f"episode 1: its {channel} .*{fault}"):
        datasets.prepare([BOS[1], bad], CONTRACT)


def test_a_subject_who_is_named_late_is_tied_to_the_policies_already_made(adas):
    datasets.remove(adas.fleet, "first")
    datasets.add(adas.fleet, ADAS[:1], subjects=["ada", "cy"])
    assert reached(adas.fleet, "cy") == {1: ("fitted", "guided")}


def test_far_outside_the_range_a_controller_says_so_and_acts_within_limits(adas):
    controller = Controller(adas.add_robot(*Purpose).directory.path)
    controller.begin_episode()
    ordinary = BOS[0].channels
    for seen, action in zip(ordinary[OBSERVATION], ordinary[ACTION], strict=True):
        np.testing.assert_allclose(controller(seen), action, atol=1e-6)
        assert not controller.outside
    limits = ranges.action_range(CONTRACT, ADAS)
    assert controller([50, -50, 50]).tolist() == [limits.high[0], limits.low[1]]
    assert controller.outside and controller.outside_terms() == ["state"]


def test_the_clamp_survives_a_round_trip_and_hides_no_fault(adas):
    policy = from_onnx(adas.onnx)
    assert to_onnx(policy) == for_fleet(adas.fleet, toy_policy(1), "it") == adas.onnx
    overflowing = PolicyRuntime(to_onnx(replace(policy, weights=1e30 * TRUTH)))
    assert np.isnan(overflowing(np.array([[1e30, 0, 0]]))).all()


def test_a_joint_that_barely_moved_still_has_room():
    seen = ADAS[0].channels[OBSERVATION] * [1, 1, 0]
    still = replace(ADAS[0], channels={**ADAS[0].channels, OBSERVATION: seen})
    assert ranges.input_range(CONTRACT, [still]).high[2] > 1


def test_erasure_takes_their_episodes_and_lists_all_that_descends_from_them(adas):
    fleet = adas.fleet
    datasets.add(fleet, BOS, subjects=["bo"])
    release(fleet, toy_policy(2))
    assert reached(fleet, "bo") == {2: ("guided",)}
    theirs = [entry.holding for entry in held(fleet) if entry.subjects == ("ada",)]

    request = erasures.request(fleet, "ada")
    assert in_use(fleet) == ids(BOS)
    assert swept(adas, request).status == "completed"
    assert [entry.id for entry in held(fleet)] == ids(BOS)
    assert not any(map(fleet.vault.has_key, theirs))
    release(fleet, toy_policy(3))
    certificate = certificates.issue(fleet, request.id)
    assert certificate.erased["public episodes"] == 3
    assert [found.version for found in certificate.models.releases] == [1, 2, 3]
    assert "fitting to their public episodes" in str(certificate.models.releases[2])
    with pytest.raises(RefusedError, match="consent to 'train' has ended"):
        datasets.add(fleet, ADAS, subjects=["ada"])
    with pytest.raises(ErasedError), fleet.transaction() as ledger:
        lineage.record_use(ledger, "ab" * 32, ids(ADAS), "guided")


def test_retraining_never_goes_back_to_a_first_policy_that_was_fitted_to_them(adas, tmp_path):
    fleet = adas.fleet
    datasets.add(fleet, BOS, subjects=["bo"])
    with pytest.raises(RefusedError, match="dataset first would guide the run"):
        retraining.plan(fleet, RUN, "ada")
    swept(adas, erasures.request(fleet, "ada"))
    with pytest.raises(RefusedError, match="covey public refit"):
        retraining.plan(fleet, RUN, "ada")

    fitted = refitting.refit(fleet, tmp_path / "clean.onnx")
    clean = release(fleet, (tmp_path / "clean.onnx").read_bytes())
    assert (fitted.episodes, clean.policy_sha256) == (2, fitted.policy_sha256)
    assert (list(reached(fleet, "ada")), list(reached(fleet, "bo"))) == ([1], [2])
    for _ in range(4):
        adas.add_robot(*Purpose)
    roll_out(adas, clean.version)
    plan = retraining.plan(fleet, RUN, "ada")
    assert (plan.release, plan.to_revoke) == (2, (1,))


def test_a_withdrawal_stops_their_use_at_once_and_the_sweep_removes_them(adas):
    subjects.grant(adas.fleet, "ada", [Purpose.TRAIN])
    assert in_use(adas.fleet) == ids(ADAS)
    subjects.withdraw(adas.fleet, "ada", [Purpose.TRAIN])
    assert (in_use(adas.fleet), len(held(adas.fleet))) == ([], 3)
    erasures.run(adas.fleet)
    assert held(adas.fleet) == []


def test_a_restriction_keeps_them_unused_until_it_is_lifted(adas):
    request = erasures.request(adas.fleet, "ada", kind="restriction")
    erasures.run(adas.fleet)
    assert in_use(adas.fleet) == []
    with pytest.raises(RefusedError, match="must be kept"):
        datasets.remove(adas.fleet, "first")
    filing.note(adas.fleet, request.id, "lifted", "at their wish")
    assert in_use(adas.fleet) == ids(ADAS)


def test_a_hold_on_any_subject_of_an_episode_delays_its_erasure(adas):
    datasets.add(adas.fleet, BOS, subjects=["ada", "bo"])
    placed = hold(adas, subject="bo")
    request = erasures.request(adas.fleet, "ada")
    assert swept(adas, request).status == "held"
    assert ([entry.id for entry in held(adas.fleet)], in_use(adas.fleet)) == (ids(BOS), [])
    holds.release(adas.fleet, placed.id, "settled")
    assert swept(adas, request).status == "completed"
    assert held(adas.fleet) == []


@pytest.mark.both_stores
def test_a_backup_restores_them_but_not_those_erased_since(tmp_path, stores):
    with scratch_writes():
        world = AdasWorld(tmp_path / "fleet", **stores())
        fleet, file = world.fleet, tmp_path / "backup.zip"
        datasets.add(fleet, BOS, subjects=["bo"])
        theirs = next(entry.holding for entry in held(fleet) if entry.subjects == ("ada",))
        first_values = ADAS[0].channels[OBSERVATION][0].tobytes()
        back_up(fleet, file)
        stolen = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        assert first_values in encrypted_objects.read(fleet, theirs)
        assert not any(first_values in data for data in (*stolen, fleet.store.get(theirs)))

        swept(world, erasures.request(fleet, "ada"))
        fleet.database.close()
        backup.restore(
            file, tmp_path / "new", fleet.vault.path, take_over=True, clock=world.clock, **stores()
        )
        restored = Fleet(tmp_path / "new", world.clock)
        assert [entry.id for entry in held(restored)] == in_use(restored) == ids(BOS)
        assert len(restored.store.keys(erasure_rules.PUBLIC)) == 2
        assert list(reached(restored, "ada")) == [1]
        restored.database.close()


def test_an_access_export_has_their_episodes_but_none_shared_with_another(adas, tmp_path):
    datasets.add(adas.fleet, BOS, subjects=["ada", "bo"])
    request = erasures.request(adas.fleet, "ada", kind="access")
    assert exports.export(adas.fleet, request.id, tmp_path / "ada.zip").public_episodes == 3
    with zipfile.ZipFile(tmp_path / "ada.zip") as archive:
        fields = json.loads(archive.read("subject.json"))
        _, channels = unpack(EpisodeHeader, archive.read(fields["public_episodes"][2]["file"]), "")
    np.testing.assert_array_equal(channels[ACTION], ADAS[2].channels[ACTION])
    assert fields["public_episodes_shared_with_others"] == 2
    assert [found["version"] for found in fields["models"]["releases"]] == [1]


def test_the_record_of_processing_counts_them(adas):
    page = processing.html(processing.record(adas.fleet))
    assert "Public datasets (now 3 episodes, of 1 named subjects)" in page


@pytest.mark.real_data
@pytest.mark.parametrize("count", [1, 3, 5, 10])
def test_a_few_real_episodes_give_ranges_that_hardly_touch_ordinary_work(data, count):
    dataset = read_demonstrations(data / "lerobot" / "g1_inspire_v21")
    episodes, outside, added_error = list(dataset.episodes.values()), [], []
    for seed in range(300, 400):
        order = np.random.default_rng(seed).permutation(len(episodes))
        public, others = ([episodes[at] for at in part] for part in np.split(order, [count]))
        seen, actions = (
            np.vstack([other.channels[name] for other in others]) for name in (OBSERVATION, ACTION)
        )
        inputs = ranges.input_range(dataset.contract, public)
        limits = ranges.action_range(dataset.contract, public)
        assert np.abs([inputs.low, inputs.high, limits.low, limits.high]).max() < 2 * np.pi
        outside.append(((seen < inputs.low) | (seen > inputs.high)).any(axis=1).mean())
        clamped = np.clip(actions, limits.low, limits.high)
        added_error.append(np.mean((clamped - actions) ** 2) / np.mean((seen - actions) ** 2))
    print(f"outside: mean {np.mean(outside):.3%}, worst {max(outside):.3%}")
    print(f"error of the clamp: mean {np.mean(added_error):.3%}, worst {max(added_error):.3%}")
    assert np.mean(outside) < 0.01 and np.mean(added_error) < 0.01
