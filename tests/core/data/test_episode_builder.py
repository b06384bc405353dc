import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from covey.core.data.episode_builder import episodes, holding
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED
from covey.core.errors import InputError
from covey.core.importing.importer import opened
from covey.core.importing.mapping import read_map
from covey.core.package.reader import Package
from covey.core.package.records import Marker
from covey.core.package.writer import PackageWriter
from covey.core.policy.contract import Actuator, Channel, PolicyContract, Source, Term
from covey.core.signals import Signal
from covey.core.system.files import read_toml, scratch_writes
from covey.lab.simulate.settings import read_run
from covey.lab.simulate.simulation import simulate
from covey.lab.simulate.sources import read_episodes

GO2 = Path(__file__).parents[3] / "examples" / "go2"
DAY_S = 1_760_000_000.0
CONTRACT = PolicyContract(
    hardware="arm",
    control_hz=10,
    observation=(Term(name="x", offset=(0,)),),
    actuators=(Actuator(name="joint", offset=1, scale=2),),
    episode_steps=10,
    clip_channels=(Channel(name="force"), Channel(name="absent")),
)


def write(path, channels, markers=(), finish=True):
    """Each channel is its times and values."""
    with scratch_writes():
        writer = PackageWriter(path)
        for name, (time_s, values) in channels.items():
            rows = np.asarray(values, np.float32).reshape(len(time_s), -1)
            writer.add(name, Signal(np.asarray(time_s, float), rows))
        for marker in markers:
            writer.mark(marker)
        writer.close() if finish else writer.release()
    return Package(path)


def ramp(rows, hz=10, start_s=DAY_S):
    time_s, counts = start_s + np.arange(rows) / hz, np.arange(rows)
    return {"x": (time_s, counts), "joint_target_rad": (time_s, 1 + 2 * counts)}


def seen(found):
    return [made.channels[OBSERVATION][:, 0].tolist() for _, _, made in found]


def test_a_fast_log_is_sampled_at_the_contracts_rate_in_windows_of_the_clock(tmp_path):
    channels = ramp(200, hz=100, start_s=DAY_S + 0.5)
    channels |= {"force": channels["x"], "place_deg": ([DAY_S], [48.5, 2.25])}
    found = list(episodes(write(tmp_path, channels), CONTRACT))
    assert [(start - DAY_S, end - DAY_S) for start, end, _ in found] == [(0, 1), (1, 2), (2, 3)]
    assert seen(found)[:2] == [[*range(0, 50, 10)], [*range(50, 150, 10)]]
    episode = found[1][2]
    assert set(episode.channels) == {OBSERVATION, ACTION, OPERATOR, PROPOSED, "force"}
    for name in ACTION, PROPOSED, "force":
        np.testing.assert_array_equal(episode.channels[name], episode.channels[OBSERVATION])
    header = episode.header
    assert (header.started.timestamp(), header.place.latitude_deg) == (DAY_S + 1, 48.5)


def test_transforms_agree_with_scipy(tmp_path):
    turn, time_s = Rotation.from_euler("xyz", [0.3, -0.5, 2]), [0, 0.1]
    channels = {
        "orientation": (time_s, [3 * turn.as_quat(scalar_first=True)] * 2),
        "v": (time_s, [[9, 1, 2, 3]] * 2),
        "joint_position_rad": (time_s, [0, 4]),
        "joint_target_rad": (time_s, [5, 7]),
    }
    sources = [
        (3, Source(channel="orientation", transform="gravity")),
        (3, Source(channel="v", columns=(1, 2, 3), transform="body_frame")),
        (1, Source(channel="joint_position_rad", transform="joint_offset")),
        (1, Source(channel="joint_target_rad", transform="action", steps_ago=1)),
    ]
    terms = [Term(name=it.channel, offset=(0,) * width, source=it) for width, it in sources]
    contract = CONTRACT.model_copy(update={"observation": terms})
    ((_, _, episode),) = episodes(write(tmp_path, channels), contract)
    expected = [*turn.inv().apply([[0, 0, -1], [1, 2, 3]]).ravel(), 3, 2]
    np.testing.assert_allclose(episode.channels[OBSERVATION], [expected], atol=1e-6)
    assert episode.channels[ACTION].tolist() == [[3]]
    assert contract.targets(holding(contract, episode.channels[OBSERVATION])).tolist() == [[4]]


def test_stale_and_missing_values_cost_their_steps_and_a_long_gap_costs_no_work(tmp_path):
    time_s = [*(np.arange(10) / 10), DAY_S]
    targets = [1, np.nan, *[1] * 9]
    channels = {"x": ([0, 0.8, DAY_S], [1, 2, 3]), "joint_target_rad": (time_s, targets)}
    assert seen(episodes(write(tmp_path, channels), CONTRACT)) == [[1, 1, 2, 2], [3]]


def test_recorded_episodes_follow_their_markers_and_windows_fill_the_rest(tmp_path):
    time_s, counts = ramp(40)["x"]
    channels = dict.fromkeys((OBSERVATION, ACTION), (time_s, counts))
    channels |= {OPERATOR: (time_s, counts == 9), PROPOSED: (time_s, -counts)}
    markers = [
        Marker(time_s[5], "episode_start", policy_sha256="a" * 64),
        Marker(time_s[22], "episode_end", succeeded=False),
        Marker(time_s[33], "episode_start"),
    ]
    found = list(episodes(write(tmp_path, channels, markers), CONTRACT))
    edges = 0, 5, 23, 30, 33, 40
    assert seen(found) == [[*range(a, b)] for a, b in itertools.pairwise(edges)]
    marked = found[1][2]
    assert (marked.header.policy_sha256, marked.header.succeeded) == ("a" * 64, False)
    assert (marked.channels[OPERATOR].argmax(), marked.channels[PROPOSED][0, 0]) == (4, -5)
    assert found[-1][1] == pytest.approx(time_s[-1], abs=1e-3)


def test_an_action_that_reaches_a_bag_late_or_early_stays_with_its_observation(tmp_path):
    time_s, counts = ramp(12)["x"]
    kept = counts != 4
    answered_s = (time_s + np.where(counts == 7, -0.001, 0.03))[kept]
    channels = {OBSERVATION: (time_s, counts), ACTION: (answered_s, counts[kept])}
    channels[OPERATOR] = answered_s, counts[kept] % 2
    found = list(episodes(write(tmp_path, channels), CONTRACT))
    assert seen(found) == [[0, 1, 2, 3, 5, 6, 7, 8, 9], [10, 11]]
    for _, _, made in found:
        np.testing.assert_array_equal(made.channels[ACTION], made.channels[OBSERVATION])
        np.testing.assert_array_equal(made.channels[OPERATOR], made.channels[OBSERVATION] % 2)


def test_the_observation_that_prompts_a_start_marker_makes_no_episode(tmp_path):
    channels = dict.fromkeys((OBSERVATION, ACTION), ramp(4)["x"])
    package = write(tmp_path, channels, [Marker(DAY_S + 0.001, "episode_start")])
    assert seen(episodes(package, CONTRACT)) == [[1, 2, 3]]


def test_an_open_package_gives_only_what_is_finished(tmp_path):
    windows = write(tmp_path / "windows", ramp(35), finish=False)
    assert seen(episodes(windows, CONTRACT)) == [[*range(10)], [*range(10, 20)]]
    kinds = enumerate(["episode_start", "episode_end", "episode_start"])
    markers = [Marker(DAY_S + min(at, 1) * 0.5, kind) for at, kind in kinds]
    marked = write(tmp_path / "marked", ramp(35), markers, finish=False)
    assert seen(episodes(marked, CONTRACT)) == [[*range(5)]]


@settings(max_examples=25)
@given(
    st.sampled_from([0, DAY_S]),
    st.sampled_from([7, 10, 30]),
    st.lists(st.tuples(st.integers(0, 70), st.sampled_from(["start", "end"])), max_size=4),
)
def test_no_step_is_lost_or_shared_and_resuming_changes_no_id(tmp_path_factory, zero_s, hz, marks):
    contract = CONTRACT.model_copy(update={"control_hz": hz})
    markers = [Marker(zero_s + at / hz, f"episode_{kind}") for at, kind in marks]
    package = write(tmp_path_factory.mktemp("log"), ramp(60, hz, zero_s), markers)
    found = list(episodes(package, contract))
    steps = [step for steps in seen(found) for step in steps]
    assert steps == sorted(set(steps))
    assert {*range(60)} - {*steps} <= {at - 1 for at, kind in marks if kind == "start"}
    for at, (_, end_s, _) in enumerate(found, start=1):
        later = episodes(package, contract, end_s)
        assert [made.id for _, _, made in later] == [made.id for _, _, made in found[at:]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"channel": "y"}, "the term x needs the channel y, but the log has joint_target_rad, x"),
        ({"channel": "x", "columns": [1]}, r"takes columns \[1\] of x, which has 1"),
        ({"channel": "x", "transform": "gravity"}, "the term x has 1 values"),
    ],
)
def test_a_log_that_does_not_fit_the_contract_is_refused(tmp_path, source, message):
    terms = (Term(name="x", offset=(0,), source=Source(**source)),)
    with pytest.raises(InputError, match=message):
        next(episodes(write(tmp_path, ramp(3)), CONTRACT.model_copy(update={"observation": terms})))


def test_a_contract_without_sources_is_written_as_before():
    assert b"source" not in CONTRACT.to_json()


def test_simulate_takes_a_folder_of_packages_and_counts_a_repeated_episode_once(tmp_path):
    time_s, values = np.arange(750) / 50, np.random.default_rng(0).normal(size=750)
    for name in "ab":
        write(tmp_path / "logs" / name, dict.fromkeys((OBSERVATION, ACTION), (time_s, values)))
    dataset, found = read_episodes(read_run(None, {"simulation": {"dataset": tmp_path / "logs"}}))
    assert [set(made.channels) for made in found] == [{OBSERVATION, ACTION}] * 3
    assert (dataset.control_hz, dataset.warnings) == (
        50,
        ["left out 3 episodes that repeat another"],
    )


@pytest.mark.real_data
def test_a_go2_walk_gives_the_same_episodes_each_time_with_the_logged_targets(data):
    contract, runs = read_toml(PolicyContract, GO2 / "contract.toml"), []
    walk = data / "robot_logs/go2_orl/processed/standard-replay-position"
    for _ in range(2):
        with opened(walk, read_map(GO2 / "map.toml")) as (package, _):
            runs.append([made for _, _, made in episodes(package, contract)])
    assert [made.id for made in runs[0]] == [made.id for made in runs[1]]
    actions = np.concatenate([made.channels[ACTION] for made in runs[0]])
    logged = np.loadtxt(walk / "command_history.csv", delimiter=",")[1:, 1:13]
    np.testing.assert_allclose(contract.targets(actions), logged, atol=1e-6)
    assert len(runs[0]) == 20


@pytest.mark.real_data
def test_training_on_the_go2_walks_beats_the_baselines(data, tmp_path):
    walks = {"dataset": data / "robot_logs/go2_orl/processed", "seed": 0}
    run = read_run(GO2 / "run.toml", {"privacy": False, "rounds": 60, "simulation": walks})
    error = simulate(run, tmp_path).error
    assert error.federated < min(error.mean_action, error.hold_position) / 4
