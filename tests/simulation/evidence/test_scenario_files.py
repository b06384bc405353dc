import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import InputError
from covey.core.system.files import read_toml
from covey.simulation.evidence import suites
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.suites import ScenarioEntry, ScenarioFile

WET = (
    'seed = 4\n[[scenario]]\nname = "wet"\n[scenario.ranges]\nfriction = [0.2, 0.3]\nload_kg = 2\n'
)


def drawn(robot, *files):
    every = suites.built_in(robot, 0), *files
    return {
        suite.name: suite
        for suite in suites.drawn(suites.sized(file, ValidationSettings()) for file in every)
    }


def test_a_file_fixes_its_own_episodes_and_moves_no_others(quadruped, tmp_path):
    (path := tmp_path / "wet.toml").write_text("\ufeff" + WET.replace("\n", "\r\n"))
    (file,) = suites.read(quadruped, [path])
    every = drawn(quadruped, file)
    wet = every.pop("wet")
    assert every == drawn(quadruped)
    assert len({condition["friction"] for condition in wet.conditions}) == 60
    assert all(
        0.2 <= condition["friction"] <= 0.3 and condition["load_kg"] == 2
        for condition in wet.conditions
    )
    assert drawn(quadruped, file.model_copy(update={"seed": 5}))["wet"].conditions != wet.conditions


def test_the_built_in_scenarios_can_be_written_out_and_given_back(quadruped, tmp_path):
    (tmp_path / "all.toml").write_bytes(suites.built_in(quadruped, 0).to_toml())
    assert drawn(quadruped, *suites.read(quadruped, [tmp_path])) == drawn(quadruped)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed = 4", "", "seed: Field required"),
        ("seed = 4", "seed = 4\nformat = 2", "does not know format 2"),
        ("[0.2, 0.3]", "[0.3, 0.2]", "swap them"),
        ("[0.2, 0.3]", "[0.2, nan]", "finite"),
        ("[0.2, 0.3]", "[-1, 0.3]", "keep friction between 0.03 and 1.2"),
        ("load_kg = 2", "delay_s = 30", "keep delay_s between 0 and 1"),
        ("load_kg = 2", "load_kg = true", "load_kg"),
        ("load_kg", "weight", "no condition named .* choose among .*load_kg"),
        ('"wet"', '"wet"\nepisodes = 0', "episodes"),
        ('"wet"', '"wet"\n[[scenario]]\nname = "wet"', "rename one"),
    ],
)
def test_a_bad_file_is_refused_by_name(quadruped, tmp_path, old, new, message):
    (path := tmp_path / "wet.toml").write_text(WET.replace(old, new))
    with pytest.raises(InputError, match=f"wet.toml.*{message}"):
        suites.read(quadruped, [path])


@given(
    st.from_regex(r"\w([\w \"'\\<\]=]{0,9}\w)?", fullmatch=True),
    st.dictionaries(st.text(max_size=5), st.tuples(*[st.floats(-1e300, 1e300)] * 2), max_size=3),
)
def test_any_scenario_survives_its_file(tmp_path, name, ranges):
    file = ScenarioFile(seed=0, scenario=(ScenarioEntry(name=name, ranges=ranges),))
    (path := tmp_path / "any.toml").write_bytes(file.to_toml())
    assert read_toml(ScenarioFile, path) == file


@pytest.mark.parametrize(("clips", "count"), [(1, 60), (20, 80), (1000, 600)])
def test_the_field_has_enough_episodes_however_many_clips_there_are(clips, count):
    suite = suites.from_clips([{"load_kg": at} for at in range(clips)], 0, 60)
    assert len(suite.conditions) == count
    assert len({condition["load_kg"] for condition in suite.conditions}) == min(clips, count)
