"""Record bags into ROBOT_DIRECTORY/bags while the owner consents. Needs only Python 3.8.

    python3 record_bags.py ROBOT_DIRECTORY /imu /joint_states

Covey imports a bag once it stops changing, so a new one is begun every ten minutes.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Callable

BAG_S = 600.0
POLL_S = 0.25
TOPICS = [
    f"/covey/{name}"
    for name in ("observation", "proposed", "action", "operator", "episode_start", "episode_end")
]


def consents(robot_directory: Path) -> bool:
    try:
        state = json.loads((robot_directory / "state.json").read_bytes())
        end = state.get("ends", {}).get("record", "9999")  # in UTC
        now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
        return state["format"] == 1 and "record" in state["consent"] and now < end[:19]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def record(
    robot_directory: Path, command: list[str], stopped: Callable[[], bool], bag_s: float = BAG_S
) -> None:
    """Runs `command` with a new bag's path after it. No overlap, so no step counts twice."""
    (folder := robot_directory / "bags").mkdir(0o700, exist_ok=True)
    while not stopped():
        if not consents(robot_directory):
            time.sleep(POLL_S)
            continue
        recorder = subprocess.Popen([*command, str(folder / f"bag-{time.time_ns()}")])
        end = time.monotonic() + bag_s
        while time.monotonic() < end and consents(robot_directory) and not stopped():
            if recorder.poll() is not None:
                sys.exit(f"{' '.join(command)} ended with status {recorder.returncode}")
            time.sleep(POLL_S)
        recorder.send_signal(signal.SIGINT)  # it closes the bag
        try:
            recorder.wait(10)
        except subprocess.TimeoutExpired:
            recorder.kill()
            recorder.wait()


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1], "robot.toml").is_file():
        sys.exit(__doc__)
    os.umask(0o077)
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda received, _: signals.append(received))
    ros = ["ros2", "bag", "record", *TOPICS, *sys.argv[2:], "--output"]
    try:
        record(Path(sys.argv[1]), ros, lambda: bool(signals))
    except FileNotFoundError:
        sys.exit("ros2 is not on the PATH; source your ROS 2 setup file first")
