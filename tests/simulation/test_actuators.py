import json
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from covey.cli.logs_and_clips import logs as commands
from covey.core.errors import InputError
from covey.core.signals import Signal
from covey.simulation.actuators import identify, identify_log

GO2_MAP = Path(__file__).parents[2] / "examples" / "go2" / "map.toml"


def driven(delay_ms, rows_s, kp=20.0, kd=0.8):
    """Two flywheels follow commands at 50 Hz. Position, torque, target and velocity, with noise."""
    rng = np.random.default_rng(delay_ms)
    targets, angle, speed, logged = rng.normal(0, 0.2, (300, 2)), np.zeros(2), np.zeros(2), []
    for ms in range(6000):
        torque = np.clip(kp * (targets[max(ms - delay_ms, 0) // 20] - angle) - kd * speed, -9, 9)
        logged.append((angle, torque, speed))
        speed = speed + 0.001 * torque / 0.05
        angle = angle + 0.001 * speed
    rows = np.array(logged)[np.round(1000 * rows_s).astype(int)]
    rows += rng.normal(size=rows.shape) * [[0.001], [0.2], [0.05]]
    position, torque, velocity = (Signal(rows_s, rows[:, at]) for at in range(3))
    return position, torque, Signal(np.arange(300) / 50, targets), velocity


@pytest.mark.parametrize("delay_ms", [0, 13, 70])
def test_gains_and_delay_are_found_in_an_irregular_log_with_a_saturating_motor(delay_ms):
    rows_s = np.unique(np.random.default_rng(0).integers(0, 6000, 1500)) / 1000
    found = identify(*driven(delay_ms, rows_s))
    assert found.parameters.delay_s == pytest.approx(delay_ms / 1000, abs=0.0011)
    assert (found.parameters.kp, found.parameters.kd) == pytest.approx((20, 0.8), rel=0.03)
    assert found.error.after < 0.2 * found.error.before
    assert (found.error.after < 0.5 * found.error.without_delay) == (delay_ms > 0)
    assert (found.undetermined, found.warnings) == ((), ())


def test_a_delay_is_undetermined_when_the_command_never_changes():
    time_s = np.arange(200) / 50
    angle = np.sin(3 * time_s)[:, None]
    torque = -20 * angle + np.random.default_rng(0).normal(0, 0.1, angle.shape)
    found = identify(Signal(time_s, angle), Signal(time_s, torque), Signal(time_s, 0 * angle))
    assert (found.undetermined, found.parameters.delay_s) == (("delay_s", "kd"), 0)


def test_joints_in_the_wrong_order_give_a_warning_and_no_values():
    position, torque, target, velocity = driven(0, np.arange(300) / 50)
    found = identify(position, Signal(torque.time_s, torque.values[:, ::-1]), target, velocity)
    assert set(found.undetermined) == {"kp", "kd", "delay_s"}
    assert "do not rely" in found.warnings[0]


def test_the_command_reads_a_table_and_names_what_it_lacks(tmp_path):
    position, torque, target, velocity = driven(40, np.arange(300) / 50)
    names = "joint_position_rad", "joint_torque_nm", "joint_target_rad", "joint_velocity_rad_s"
    table = np.column_stack(
        [target.time_s, *(it.values[:, 0] for it in (position, torque, target, velocity))]
    )

    def run(rows, columns):
        header = ",".join(["time", *names][:columns])
        np.savetxt(
            log := tmp_path / "log.csv",
            table[:rows, :columns],
            delimiter=",",
            header=header,
            comments="",
        )
        (app := typer.Typer()).command()(commands.identify)
        return CliRunner().invoke(app, [str(log), "--json"], catch_exceptions=False).stdout

    found = json.loads(run(300, 5))
    assert found["parameters"] == pytest.approx({"kp": 20, "kd": 0.8, "delay_s": 0.04}, rel=0.05)
    assert found["error"]["after"] < found["error"]["before"]
    with pytest.raises(InputError, match=r"log\.csv: has no joint_target_rad; name the columns"):
        run(300, 3)
    with pytest.raises(InputError, match=r"log\.csv: 10 rows have"):
        run(10, 5)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "delay_s"),
    [
        ("standard-replay-position", 0.02),
        ("standard-replay-position-2", 0),
        ("test_6", 0.01),
        ("transparent-replay-position", 0),
    ],
)
def test_a_real_go2_has_kp_36_and_its_delay_is_found(data, name, delay_s):
    found = identify_log(data / "robot_logs/go2_orl/processed" / name, GO2_MAP)
    assert found.parameters.kp == pytest.approx(36, rel=0.1)
    assert found.parameters.delay_s == delay_s
    assert found.error.after < 0.3 * found.error.before


@pytest.mark.real_data
def test_a_real_log_of_another_kind_of_controller_gives_no_values(data):
    assert "kp" in identify_log(data / "robot_logs/go2_orl/bags/test_4", GO2_MAP).undetermined
