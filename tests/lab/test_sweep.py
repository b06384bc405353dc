import csv

import pytest

from covey.core.errors import InputError
from covey.core.system.files import read_toml
from covey.lab.simulate import simulation
from covey.lab.sweep import sweep
from covey.lab.sweep_report import SweepRun, summarise
from covey.server.training.run_file import RunFile
from tests.support import write_dataset

SWEEP = """
run = "run.toml"
strategies = ["fedavg", { name = "fedadam", learning_rate = 0.01 }]
epsilons = [8, "none"]
seeds = [1, 2]
variants = { "=1+1 $x" = {} }
"""


@pytest.fixture
def file(tmp_path):
    write_dataset(tmp_path / "data")
    (tmp_path / "run.toml").write_text('rounds = 2\n[simulation]\ndataset = "data"\nrobots = 3')
    (tmp_path / "sweep.toml").write_text(SWEEP)
    return tmp_path / "sweep.toml"


def test_an_interrupted_sweep_resumes_and_runs_nothing_twice(file, tmp_path, monkeypatch):
    trained, train = [], simulation.train

    def interrupted(run, *rest):
        trained.append(run)
        if len(trained) == 4:
            raise KeyboardInterrupt
        return train(run, *rest)

    monkeypatch.setattr(simulation, "train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep(file, tmp_path / "out")
    result = sweep(file, tmp_path / "out")
    assert (len(result.runs), len(trained)) == (8, 9)
    rows = list(csv.DictReader(result.table.read_text().splitlines()))
    assert [(row["strategy"], row["epsilon"], row["seeds"]) for row in rows] == [
        (strategy, epsilon, "2")
        for strategy in ("fedavg", "fedadam learning_rate=0.01")
        for epsilon in ("8.0", "")
    ]
    assert rows[0]["variant"] == "'=1+1 $x"
    assert "=1+1 $x fedavg" in result.plot.read_text()
    for_the_fleet = read_toml(RunFile, result.runs[0].policy.with_name("run.toml"))
    assert for_the_fleet.plan(3, surveys=3).spend() == result.runs[0].privacy


def test_one_unsound_combination_stops_the_sweep_before_it_starts(file, tmp_path):
    file.write_text(SWEEP.replace("fedavg", "median"))
    with pytest.raises(InputError, match="a secure sum hides them"):
        sweep(file, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sweep_keeps_out_of_a_folder_that_is_not_its_own(file, tmp_path):
    with pytest.raises(InputError, match="already in use"):
        sweep(file, tmp_path)


def test_the_interval_is_students_and_failures_are_counted():
    labels = {"variant": "", "strategy": "a", "epsilon": 8, "seed": 0}
    success = {"before": 0.1, "flat_after": 1, "episodes": 9}
    runs = [SweepRun(**labels, success=success | {"after": after}) for after in (0.4, 0.5, 0.6)]
    (summary,) = summarise([*runs, SweepRun(**labels, failure="no round")])
    assert (summary.low, summary.high) == pytest.approx((0.2516, 0.7484), abs=1e-4)
    assert (summary.seeds, summary.failed) == (3, 1)


def test_a_run_that_diverges_is_counted_and_the_sweep_goes_on(file, tmp_path):
    file.write_text(SWEEP.replace("0.01", "1e300").replace("[1, 2]", "[1]"))
    assert [row.failed for row in sweep(file, tmp_path / "out").summary] == [0, 0, 1, 1]
