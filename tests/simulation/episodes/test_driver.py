from datetime import UTC, datetime

import numpy as np
import pytest
import torch

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED
from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.lab import field
from covey.server import adoption, dossiers
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.episodes.driver import Driver
from covey.simulation.evidence.fleet import FleetDossier
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.training import teaching
from covey.simulation.validation import validate
from tests.simulation.turntable import GOAL, clock, policy_of, summing, turntable

CAMERA = 'cameras = [{ name = "wrist", height = 2, width = 2 }]'
CHOICES = 'choices = [{ name = "stay", action = [0] }, { name = "go", action = [0.6] }]'
QUICK = ValidationSettings(episodes=4, edge_episodes=2, search_episodes=0, failures=1)


def logs_of(robot, policy, conditions=({},) * 3, **options):
    rng = np.random.default_rng(0)
    return run_episodes(robot, policy, conditions, rng, record=True, **options).logs


def to_goal(robot):
    return policy_of(robot, lambda goal: goal / 5 + 0.6)


def looking(robot):
    return policy_of(robot, lambda pixels: pixels.mean(1, keepdim=True), "wrist", 12)


def test_no_state_passes_between_slots_or_runs(tmp_path):
    policy = PolicyRuntime(summing(robot := turntable(tmp_path)))
    for log in *logs_of(robot, policy), *logs_of(robot, policy):
        assert log[ACTION] == pytest.approx(log[OBSERVATION].cumsum(axis=0), rel=1e-5)


def test_each_site_runs_its_own_policy_with_its_own_state(tmp_path):
    robot, rng = turntable(tmp_path), np.random.default_rng(0)
    adding, counting = PolicyRuntime(summing(robot)), PolicyRuntime(clock(robot))
    sites = [field.Site("floor", {}, field.Place(latitude_deg=0, longitude_deg=0))] * 3
    days = list(field.walk(robot, sites, [adding, counting, adding], 2, datetime.now(UTC), rng))
    for policy, day in zip([adding, counting, adding], days, strict=True):
        for episode in day:
            assert episode.channels[PROPOSED] == pytest.approx(policy.play(episode.channels))


def test_a_teleoperator_with_memory_has_seen_the_steps_before_it_takes_over(tmp_path):
    operator = teaching.teleoperator(robot := turntable(tmp_path), summing(robot))
    for log in logs_of(robot, PolicyRuntime(to_goal(robot)), operator=operator):
        helped = log[OPERATOR][:, 0] > 0
        assert helped.any() and not helped[0]
        assert log[ACTION][helped] == pytest.approx(log[OBSERVATION].cumsum(axis=0)[helped])


def test_a_new_chunk_begins_when_a_takeover_ends(tmp_path):
    robot = turntable(tmp_path)
    robot.contract = robot.contract.model_copy(update={"episode_steps": 15})
    chunk = 1 + torch.arange(15.0).reshape(1, 15, 1) / 100
    policy = PolicyRuntime(policy_of(robot, lambda goal: goal[:, None] * 0 + chunk))
    for log in logs_of(robot, policy, operator=np.zeros_like):
        handed_back = np.flatnonzero(np.diff(log[OPERATOR][:, 0]) < 0)[0] + 1
        assert log[ACTION][handed_back, 0] == 1 < log[PROPOSED][handed_back - 1, 0]


def test_warming_up_gives_every_slot_the_earlier_steps(tmp_path):
    driver = Driver(PolicyRuntime(summing(turntable(tmp_path))), 2)
    driver.warm_up(np.array([[1], [2]], np.float32))
    driver.reset(np.array([1]))
    assert driver.act(np.full((2, 1), 4, np.float32)).tolist() == [[7], [4]]


@pytest.mark.parametrize("kind", ["recurrent", "chunked", "discrete"])
def test_any_kind_of_policy_is_validated(tmp_path, kind):
    robot = turntable(tmp_path, GOAL, CHOICES if kind == "discrete" else "")
    if kind == "discrete":
        current = policy_of(robot, lambda goal: goal * 0 + torch.tensor([[1.0, 0.0]]))
        candidate = policy_of(robot, lambda goal: goal * 0 + torch.tensor([[0.0, 1.0]]))
    else:
        current = summing(robot) if kind == "recurrent" else clock(robot)
        candidate = policy_of(robot, lambda goal: (goal / 5 + 0.6)[:, None].repeat(1, 4, 1))
    if kind == "recurrent":
        current, candidate = candidate, current
    nominal = validate(robot, candidate, current, settings=QUICK).validation.comparisons[0]
    assert (nominal.won > 0, nominal.lost > 0) == (kind != "recurrent", kind == "recurrent")


def test_a_policy_with_a_camera_is_judged_by_the_fleets_own_evidence(tmp_path):
    (folder := tmp_path / "robot").mkdir()
    robot = turntable(folder, GOAL, CAMERA)
    with pytest.raises(InputError, match="the candidate: the policy reads the camera wrist"):
        validate(robot, looking(robot), to_goal(robot))
    (file := tmp_path / "blind.onnx").write_bytes(to_goal(robot))
    fleet = adoption.adopt(file, tmp_path / "fleet", simulated_as=str(folder), episodes=4).fleet
    verdict = dossiers.validate(fleet, looking(robot)).validation
    assert isinstance(dossiers.read(fleet, verdict).dossier, FleetDossier)


@pytest.mark.parametrize("fault", [{"sensor_noise": 1.0}, {"sensor_dropout": 0.5}])
def test_a_faulty_reading_ages_unchanged_through_a_history(tmp_path, fault):
    term = '{ name = "joint_position_rad", size = 1, scale = [-4], history = 3, clip = 2 }'
    robot = turntable(tmp_path, f"observation = [{term}]")
    clean, faulty = (
        logs_of(robot, lambda seen: np.ones((len(seen), 1)), [conditions])[0][OBSERVATION]
        for conditions in ({}, fault)
    )
    assert (faulty != clean).any() and len(set(faulty[0])) == 1
    np.testing.assert_array_equal(faulty[1:, :2], faulty[:-1, 1:])
