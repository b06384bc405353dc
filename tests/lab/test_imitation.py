"""Demonstrations through the whole loop. No seed here was used for tuning."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from covey.core.errors import InputError
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.model.onnx_file import read_policy, to_onnx
from covey.core.system.plugins import Choice
from covey.lab.demo.demonstrations import demo, split
from covey.lab.simulate.settings import read_run
from covey.lab.simulate.simulation import simulate
from covey.server import dossiers, releases
from covey.server.fleet import Fleet
from covey.server.public import datasets
from covey.server.runs.evaluations import evaluation
from tests.commands import covey_here
from tests.live import in_namespace, raise_loopback, run_page
from tests.summing import answered, remembering
from tests.support import write_dataset


@pytest.fixture(scope="module")
def g1(data):
    return data / "lerobot" / "g1_inspire_v21"


@pytest.fixture(scope="module")
def five(g1, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imitation")
    return [demo(g1, folder / str(seed), seed=seed) for seed in range(1, 6)]


def test_the_demo_runs_the_loop_on_a_dataset(tmp_path):
    result = demo(
        write_dataset(tmp_path / "data", episodes=100), tmp_path / "out", public=1, seed=0
    )
    assert result.error.after < min(result.error.before, result.error.hold_position)
    assert (result.release.stage, len(result.canaries), result.overridden) == ("canary", 2, False)
    assert (result.erasure.status, result.erasure.logs) == ("completed", 8)
    assert (result.privacy.epsilon, result.privacy.releases) == (8, 11)
    assert "in open loop" in result.report.read_text()
    with pytest.raises(InputError, match="give a smaller --public"):
        demo(tmp_path / "data", tmp_path / "other", public=80)


@pytest.mark.parametrize("privacy", [{"epsilon": 0.2}, {"epsilon": 0.2, "unit": "robot"}])
def test_steps_shrink_to_nothing_where_noise_outweighs_the_episodes(tmp_path, privacy):
    data = {"dataset": write_dataset(tmp_path / "data", episodes=20), "seed": 0}
    for name, more in {"guided": {"public": 5}, "blank": {}}.items():
        run = read_run(None, {"rounds": 4, "privacy": privacy, "simulation": data | more})
        error = simulate(run, tmp_path / name).error
        assert error.federated < 1.02 * (error.start or error.hold_position)


@pytest.mark.real_data
def test_private_training_beats_holding_position_and_the_public_policy(five):
    errors = np.array([[*dict(result.error).values()] for result in five])
    print(errors, errors.mean(axis=0))
    before, after, holding = errors.mean(axis=0)
    assert after < min(0.85 * holding, before)
    assert {(result.release.stage, result.overridden) for result in five} == {("canary", False)}


@pytest.mark.real_data
def test_a_policy_with_reversed_joints_fails_the_gates(five, g1):
    fleet, policy = Fleet(five[0].fleet), read_policy(five[0].fleet / "candidate.onnx")
    weights = policy.weights.copy()
    for part in policy.architecture.split(weights)[-1]:
        part[:] = part[::-1].copy()
    backwards = to_onnx(replace(policy, weights=weights))
    assert "Beats holding position" in dossiers.validate(fleet, backwards).validation.failed
    test = split(list(read_demonstrations(g1).episodes.values()), 5, 1).test
    datasets.add(fleet, test, name="exam", test=True)
    assert dossiers.validate(fleet, backwards).validation.failed == [
        "Public test set",
        "Beats holding position",
    ]
    assert dossiers.validate(fleet, to_onnx(policy)).validation.passed


@pytest.mark.real_data
@pytest.mark.parametrize("episodes", [75, 300])
def test_on_the_g1_the_intervals_cover_as_often_as_they_claim(five, g1, episodes):
    every, rng = list(read_demonstrations(g1).episodes.values()), np.random.default_rng(episodes)
    covered, widths = [], []
    for result in five:
        fleet, parts = Fleet(result.fleet), split(every, 5, result.seed)
        policies = [("new", (result.fleet / "candidate.onnx").read_bytes())]
        policies.append(("old", releases.policy(fleet, 1)))
        job = remembering(evaluation(fleet, policies, Choice(name="cloning"), parts.public))
        others, rows = parts.private + parts.test, {}
        truth = job.encoding.design @ np.mean([job.errors(its) for its in others], axis=0)
        for _ in range(200):
            counts = rng.multinomial(episodes, [1 / len(others)] * len(others))
            found = answered(job, others, 3.94, rng, counts, rows)  # epsilon 3, on ten robots
            seen = [its.error for its in found.policies] + [its.difference for its in found.pairs]
            if all(seen):
                covered.append(
                    [its.low <= true <= its.high for its, true in zip(seen, truth, strict=True)]
                )
                widths.append([(its.high - its.low) / 2 / truth[2] for its in seen])
    print(episodes, len(covered), np.mean(covered, axis=0), np.median(widths, axis=0))
    assert len(covered) > 950
    assert np.mean(covered, axis=0).min() > 0.93


@pytest.mark.real_data
def test_three_episodes_without_privacy_end_no_worse_than_they_began(g1, tmp_path):
    files, ratios = sorted(g1.glob("data/*/*.parquet")), []
    for seed in range(11, 21):
        folder = tmp_path / str(seed)
        (folder / "data" / "chunk-000").mkdir(parents=True)
        (folder / "meta").symlink_to(g1 / "meta")
        for file in np.random.default_rng(seed).choice(files, 3, replace=False):
            pq.write_table(pq.read_table(file), folder / "data" / "chunk-000" / file.name)
        run = read_run(None, {"privacy": False, "simulation": {"dataset": folder, "seed": seed}})
        error = simulate(run, folder / "out").error
        ratios.append(np.array([error.start, error.federated]) / error.hold_position)
    print(ratios, np.mean(ratios, axis=0))
    start, end = np.mean(ratios, axis=0)
    assert end <= min(1, 1.005 * start)


@pytest.mark.real_data
def test_the_tutorial_leads_to_a_release_on_real_processes(request, g1, tmp_path):
    if not in_namespace(request):
        return
    raise_loopback()
    run_page("tutorial.md", tmp_path, DATA=str(g1))

    def shown(*command):
        return json.loads(covey_here(*command, "--fleet", tmp_path / "fleet", "--json").stdout)

    run = shown("train", "show", 1)
    assert (run["privacy"]["mode"], run["note"]) == ("distributed", "signed as release 2")
    assert not shown("release", "list")["releases"][-1]["overridden"]
    assert list((tmp_path / "robot-3" / "logs").glob("*")) == []
