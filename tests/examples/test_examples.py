import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from covey_examples.recoveries import Recoveries

from covey.core.episode import ACTION
from covey.lab.simulate.settings import read_run
from covey.lab.simulate.simulation import simulate
from tests.support import episode, miss, toy_run, train

ROOT = Path(__file__).parents[2]
RUNS = ROOT / "examples" / "runs"


def test_the_task_takes_the_first_steps_of_each_takeover():
    twice = episode(0, takeover=[0, 1, 2, 10, 11, 12, 13])
    targets = Recoveries(steps=2).examples(twice).targets
    np.testing.assert_equal(targets, twice.channels[ACTION][[0, 1, 10, 11]])


def test_the_task_and_the_strategy_learn_under_the_secure_sum():
    strategy = {"name": "sign", "learning_rate": 0.04}
    run = toy_run(
        rounds=15, task={"name": "recoveries"}, strategy=strategy, privacy={"epsilon": 100}
    )
    assert miss(train(run)) < 0.3


@pytest.mark.parametrize("name", ["charging-shifts", "joystick"])
def test_a_run_file_for_the_quadruped_runs(tmp_path, name):
    smaller = {
        "rounds": 2,
        "episodes": 1,
        "held_out": 1,
        "simulation": {"test_episodes": 1, "seed": 0},
    }
    result = simulate(read_run(RUNS / f"{name}.toml", smaller), tmp_path)
    assert (result.success.episodes, result.privacy.releases) == (7, 3)
    assert result.steps == (4 if name == "charging-shifts" else 2)


@pytest.mark.real_data
def test_the_image_policy_learns_the_g1s_actions_from_its_video(data, tmp_path):
    dataset = {"simulation": {"dataset": data / "lerobot" / "g1_inspire_v21", "seed": 0}}
    error = simulate(read_run(RUNS / "image-policy.toml", dataset), tmp_path).error
    assert error.federated < error.mean_action / 2


def benchmark(name):
    command = [sys.executable, "-m", "benchmarks", name, "--quick"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


@pytest.mark.full_size
def test_flowers_memory_grows_with_the_robots_and_coveys_does_not():
    figures = benchmark("aggregation")
    updates_mb = figures["robots"] * figures["parameters"] * 4 / 1e6
    assert figures["peer"] > updates_mb
    assert figures["ours_with_four_times_the_robots"] < figures["ours"] + updates_mb


@pytest.mark.full_size
def test_both_secure_sums_give_the_mean():
    cases = benchmark("secure-sum")["cases"]
    assert max(case[side]["max_error"] for case in cases for side in ("ours", "peer")) < 1e-3


@pytest.mark.full_size
def test_a_crowd_loses_no_clip_when_the_gateway_is_killed():
    figures = benchmark("crowd")
    assert (figures["acknowledged"], figures["in_ledger"], figures["lost"]) == (24, 24, 0)


@pytest.mark.full_size
def test_a_robot_takes_the_memory_for_training_only_while_it_trains():
    figures = benchmark("idle")
    assert figures["training_mb"] > figures["waiting"]["mb"] > figures["idle"]["mb"]
