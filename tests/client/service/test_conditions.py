import json
import os
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.service import READY
from covey.client.service.conditions import Sample, Sensor, not_ready_reasons, worst
from covey.client.settings import Conditions, Readings
from covey.client.storage.timekeeping import clock_fault
from covey.core.errors import InputError

GOOD = READY.model_dump()


def kinds(folder, callback=None, **settings):
    limits = Conditions(**{"power_supply": ""} | settings)
    return [
        reason.kind
        for reason in not_ready_reasons(Sensor(folder, limits, callback).sample(), limits)
    ]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({}, []),
        ({"battery_percent": 50, "temperature_c": 45, "pose": [1, 2]}, []),
        ({"charging": False}, ["not charging"]),
        ({"idle": False, "unmetered": False}, ["busy", "metered network"]),
        ({"battery_percent": 49.9}, ["battery low"]),
        ({"temperature_c": 45.1}, ["too hot"]),
        *(({name: None}, ["conditions unknown"]) for name in GOOD),
    ],
)
def test_each_condition_must_be_known_to_hold(tmp_path, change, found):
    (tmp_path / "conditions.json").write_text(json.dumps(GOOD | change), "utf-8-sig")
    assert kinds(tmp_path) == found


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"idle": "no"}',
        '{"temperature_c": NaN}',
        '{"temperature_c": false}',
        "[" * 9999,
        " " * 2**17,
    ],
)
def test_a_bad_file_means_no_even_if_all_else_holds(tmp_path, text):
    (tmp_path / "conditions.json").write_text(text)
    assert kinds(tmp_path, assume=GOOD) == ["conditions unknown"]


def test_a_named_file_must_exist_and_none_need_be_named(tmp_path):
    assert kinds(tmp_path, assume=GOOD, file="state.json") == ["conditions unknown"]
    assert kinds(tmp_path, assume=GOOD, file="") == []


def test_a_stale_file_means_no(tmp_path):
    (path := tmp_path / "conditions.json").write_text("{}")
    assert kinds(tmp_path, assume=GOOD) == []
    os.utime(path, (0, path.stat().st_mtime - 61))
    assert kinds(tmp_path, assume=GOOD) == ["conditions unknown"]


@pytest.mark.parametrize(
    ("supplies", "found"),
    [
        ({"BAT0": "type=Battery status=Charging capacity=80 temp=300"}, []),
        (
            {
                "BAT0": "type=Battery status=Full capacity=101 temp=300",
                "AC": "type=Mains online=1",
                "USB": "type=USB online=0",
            },
            [],
        ),
        (
            {"BAT0": "type=Battery status=Discharging capacity=20 temp=460"},
            ["not charging", "battery low", "too hot"],
        ),
        (
            {"BAT0": "type=Battery status=Full capacity=99 temp=300", "AC": "type=Mains online=0"},
            ["not charging"],
        ),
        ({"BAT0": "type=Battery status=Unknown capacity=80 temp=300"}, ["conditions unknown"]),
        (
            {
                "BAT0": "type=Battery status=Full capacity=80 temp=300",
                "pad": "type=Battery scope=Device capacity=5",
            },
            [],
        ),
    ],
)
def test_power_supply_files(tmp_path, supplies, found):
    for name, attributes in supplies.items():
        (tmp_path / name).mkdir()
        for key, value in (attribute.split("=") for attribute in attributes.split()):
            (tmp_path / name / key).write_text(f"{value}\n")
    assert (
        kinds(tmp_path, power_supply=str(tmp_path), assume={"idle": True, "unmetered": True})
        == found
    )


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("""echo '{"idle": true}'""", []),
        ("""echo '{"idle": false}'""", ["busy"]),
        ("echo {}; exit 3", ["conditions unknown"]),
        ("sleep 600; echo {}", ["conditions unknown"]),
    ],
)
def test_a_command(tmp_path, script, found):
    assert kinds(tmp_path, command=["sh", "-c", script], assume=GOOD) == found


def test_a_callback_given_or_named(tmp_path):
    assert kinds(tmp_path, lambda: GOOD) == []
    assert kinds(tmp_path, lambda: 1 / 0, assume=GOOD) == ["conditions unknown"]
    limits = Conditions(callback="covey.client.service:READY.model_dump", power_supply="")
    assert Sensor(tmp_path, limits).sample() == Sample(READY)
    with pytest.raises(InputError, match="callback: No module"):
        Sensor(tmp_path, Conditions(callback="no_such_module:function"))


FLAG = st.none() | st.booleans()
READINGS = st.builds(
    Readings,
    charging=FLAG,
    idle=FLAG,
    unmetered=FLAG,
    battery_percent=st.none() | st.floats(0, 100),
    temperature_c=st.none() | st.floats(-40, 120),
)


@given(st.lists(READINGS, min_size=1, max_size=4))
def test_no_source_can_overrule_anothers_no(readings):
    def known(sample):
        return {reason.kind for reason in not_ready_reasons(Sample(sample), Conditions())} - {
            "conditions unknown"
        }

    assert known(worst(readings)) == set().union(*map(known, readings))


def test_a_clock_is_wrong_past_five_minutes():
    assert clock_fault(timedelta(minutes=-5)) is None
    assert "6 minutes behind" in clock_fault(timedelta(minutes=-6))
