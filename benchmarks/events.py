"""Recall and false alarms of the event detectors. It has no peer.

Simulated falls: the base policy walks at the seven sites with no operator. The detectors get only
the noisy orientation and height, and the simulator's own state says which episodes fell. The force
windows and the real walks and drives are read from COVEY_TEST_DATA.
"""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from covey.client import events
from covey.client.settings import Thresholds
from covey.core.data.dataset import UNDATED
from covey.core.episode import Episode
from covey.core.runtime import PolicyRuntime
from covey.core.signals import ORIENTATION, WRENCH
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.robot import BASE_FILE

ROOT = Path(__file__).parents[1]
QUADRUPED = Thresholds(floors={"height_m": 0.17})  # set on seed 0
_FORCE_HZ = 15 / 0.315


def compare(*, quick: bool) -> dict[str, Any]:
    data = Path(os.environ.get("COVEY_TEST_DATA", ROOT.parent / "shared" / "data"))
    logs, forces = data / "robot_logs", data / "events" / "uci_robot_failures"
    return {
        "simulated": simulated(seed=1, episodes=60 if quick else 400),
        **{name: force_windows(forces / f"{name}.data.txt") for name in ("lp1", "lp4")},
        "go2": routine(sorted(logs.glob("go2_orl/processed/*/")), "go2"),
        "husky": routine(sorted(logs.glob("borealtc_husky/*/")), "husky"),
    }


def simulated(seed: int, episodes: int) -> dict[str, int]:
    robot, rng, counts = load_robot("quadruped"), np.random.default_rng(seed), Counter[str]()
    policy = PolicyRuntime((robot.policies / BASE_FILE).read_bytes())
    for site in robot.sites:
        run = run_episodes(
            robot, policy, [site.draw(rng) for _ in range(episodes)], rng, record=True
        )
        for log, fell in zip(run.logs, run.fell.tolist(), strict=True):
            sensed = {name: log[name] for name in (ORIENTATION, "height_m")}
            flagged = "fall" in _kinds(sensed, robot.contract.control_hz, QUADRUPED)
            counts.update(
                {
                    "falls": fell,
                    "found": fell and flagged,
                    "others": not fell,
                    "false_alarms": flagged and not fell,
                }
            )
    return {name: int(count) for name, count in counts.items()}


def force_windows(path: Path) -> dict[str, int]:
    """The default thresholds were set on lp1."""
    counts = Counter[str]()
    for label, rows in re.findall(r"([a-z_]+)\s+([-\d\s]+)", path.read_text()):
        wrench = np.array(rows.split(), np.float32).reshape(-1, 6)
        flagged = "collision" in _kinds({WRENCH: wrench}, _FORCE_HZ, Thresholds())
        names = ("normal", "false_alarms") if label == "normal" else ("failures", "found")
        counts.update(dict(zip(names, (1, int(flagged)), strict=True)))
    return dict(counts)


def routine(logs: list[Path], robot: str) -> dict[str, Any]:
    found = [events.find(log, ROOT / "examples" / robot / "map.toml")[0] for log in logs]
    return {
        "logs": len(logs),
        "events": dict(Counter(event.kind for listed in found for event in listed)),
    }


def _kinds(channels: dict[str, Array], hz: float, limits: Thresholds) -> set[str]:
    return {
        event.kind
        for event in events.search(events.EpisodeLog(Episode(UNDATED, channels), hz), limits)
    }
