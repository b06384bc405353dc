"""A private policy names only the classes that its run file lists."""

import pytest

from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.lab.simulate.settings import resolve
from covey.lab.simulate.simulation import simulate
from covey.lab.simulate.sources import read_episodes


@pytest.fixture
def run_on(tmp_path):
    rows = [f"{row % 7},{'left' if row % 7 < 3 else 'right'}" for row in range(199)]
    (table := tmp_path / "log.csv").write_text("\n".join(["x,action", *rows, "9,visit_owner_1"]))

    def run_on(privacy=None, **simulation):
        fields = {"dataset": table, "robots": 1, "hidden": []} | simulation
        privacy = {"epsilon": 8, "mode": "local"} if privacy is None else privacy
        return resolve({"rounds": 1, "privacy": privacy, "simulation": fields}, "the test")

    return run_on


def test_with_privacy_words_from_the_data_stop_the_run(run_on):
    with pytest.raises(InputError, match="classes = "):
        read_episodes(run_on())
    assert "visit_owner_1" in read_episodes(run_on(privacy=False))[0].classes
    with pytest.raises(InputError, match="none of the words"):
        read_episodes(run_on(classes=["up", "down"]))


def test_no_file_of_a_private_run_has_a_word_that_is_not_listed(run_on, tmp_path):
    result = simulate(
        run_on(classes=["right", "left", "stop"], centralised=False), out := tmp_path / "out"
    )
    choices = PolicyRuntime(result.policy.read_bytes()).header.contract.choices
    assert [choice.name for choice in choices] == ["right", "left", "stop"]
    assert not any(b"visit_owner_1" in path.read_bytes() for path in out.iterdir())
