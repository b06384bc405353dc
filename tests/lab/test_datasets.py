import numpy as np
import pytest

from covey.core.errors import InputError, RefusedError
from covey.core.model.onnx_file import read_policy, to_onnx
from covey.core.policy.spec import Policy
from covey.lab.simulate.settings import read_run
from covey.lab.simulate.simulation import simulate
from tests.support import CONTRACT, LINEAR, write_dataset


def on(dataset, out, **changes):
    return simulate(read_run(None, {"simulation": {"dataset": dataset, "seed": 0}} | changes), out)


def test_too_little_data_gives_a_plain_warning(tmp_path):
    result = on(write_dataset(tmp_path / "data"), tmp_path / "out", rounds=5)
    assert any("too little data for epsilon 8" in warning for warning in result.warnings)


def test_the_written_run_file_repeats_the_run(tmp_path):
    first = on(write_dataset(tmp_path / "data"), tmp_path / "first", rounds=3)
    second = simulate(read_run(tmp_path / "first" / "run.toml"), tmp_path / "second")
    assert first.policy.read_bytes() == second.policy.read_bytes()


@pytest.mark.real_data
def test_on_the_g1_federated_training_is_as_good_as_centralised(data, tmp_path):
    error = on(data / "lerobot" / "g1_inspire_v21", tmp_path, privacy=False).error
    assert (error.mean_action, error.hold_position) == pytest.approx((0.0216, 0.00204), rel=0.01)
    assert error.centralised < 0.0013  # ridge regression's
    assert error.federated < 1.15 * error.centralised


@pytest.mark.real_data
def test_on_the_g1_private_training_beats_holding_position(data, tmp_path):
    result = on(data / "lerobot" / "g1_inspire_v21", tmp_path)
    assert result.error.federated < result.error.hold_position
    assert (result.privacy.epsilon, result.privacy.releases) == (8, 43)
    assert result.warnings == ("observation.images.cam_high: 99 of 100 videos are missing",)


@pytest.mark.real_data
@pytest.mark.parametrize("changes", [{}, {"privacy": False, "rounds": 5}])
def test_a_dataset_that_never_moves_gives_warnings_not_a_crash(data, tmp_path, changes):
    warnings = " ".join(on(data / "lerobot" / "so101_v30", tmp_path, **changes).warnings)
    assert "6 of 6 columns never change" in warnings
    assert "the errors say nothing" in warnings


def test_an_imported_policy_goes_on_training(tmp_path):
    data = write_dataset(tmp_path / "data")
    first = on(data, tmp_path / "first", privacy=False, rounds=3)
    changes = {
        "privacy": False,
        "rounds": 30,
        "simulation": {"dataset": data, "policy": first.policy},
    }
    assert (
        simulate(read_run(None, changes), tmp_path / "more").error.federated
        < first.error.federated / 3
    )


def test_a_task_that_needs_a_channel_that_the_dataset_lacks_is_refused(tmp_path):
    task = {"name": "cloning", "inputs": ["observation", "force"]}
    with pytest.raises(InputError, match="needs the channel 'force'"):
        on(write_dataset(tmp_path / "data"), tmp_path / "out", task=task)


@pytest.mark.real_data
def test_discrete_actions_are_cloned_from_the_wall_following_robots_table(data, tmp_path):
    error = on(data / "robot_logs" / "uci_wall_following", tmp_path, privacy=False).error
    assert (error.discrete, error.hold_position) == (True, None)
    assert error.federated < 0.2 < 0.5 < error.mean_action


def test_held_out_scores_are_plotted_unless_the_noise_drowns_them(tmp_path):
    data = write_dataset(tmp_path / "data", episodes=25)
    exact, noisy = (
        on(data, tmp_path / name, rounds=4, held_out=1, privacy=privacy)
        for name, privacy in (("exact", False), ("noisy", {"epsilon": 0.1}))
    )
    scores = [record.score for record in exact.sums if record.score]
    assert scores[-1] < scores[0]
    assert [path.parent.name for path in tmp_path.glob("*/curve.svg")] == ["exact"]
    assert any("no curve" in warning for warning in noisy.warnings)


def test_a_policy_keeps_its_limit_on_actions_and_its_past_is_not_covered(tmp_path):
    contract = CONTRACT.model_copy(update={"action_limit": 0.5})
    square = LINEAR.model_copy(update={"outputs": 3})
    (start := tmp_path / "start.onnx").write_bytes(to_onnx(Policy(contract, square, np.ones(12))))
    changes = {
        "rounds": 2,
        "simulation": {"dataset": write_dataset(tmp_path / "data"), "policy": start},
    }
    result = simulate(read_run(None, changes), tmp_path / "out")
    assert read_policy(result.policy).contract == contract
    assert any("already learned" in warning for warning in result.warnings)


def test_only_the_training_episodes_of_robots_that_took_part_are_counted(tmp_path):
    slow = {"robots": 4, "stragglers": 0.25, "straggler_s": 80_000, "seed": 0}
    data = {"dataset": write_dataset(tmp_path / "data", episodes=20)}
    result = on(None, tmp_path / "out", rounds=2, held_out=1, simulation=slow | data)
    assert (result.episodes.train, result.seeded_noise) == (9, True)
    assert "1 of 4 robots never took part" in result.warnings
    assert any("default floor would decline" in warning for warning in result.warnings)


def test_values_that_overflow_and_a_policy_past_the_limit_are_refused(tmp_path):
    (table := tmp_path / "log.csv").write_text(
        "a,b\n" + "1,2\n" * 99 + "3e38,-3e38\n" + "3e38,3e38\n" * 150
    )
    with pytest.raises(RefusedError, match="huge values"):
        on(table, tmp_path / "out", rounds=2, privacy=False)
    with pytest.raises(InputError, match="the limit is 20,000,000"):
        on(None, tmp_path / "out", simulation={"dataset": table, "hidden": [10_000, 10_000]})
