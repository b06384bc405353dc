"""Federated only, refined only, and both, on the same fresh episodes.

`COVEY_FLEET` names the folder of a finished `covey demo`, which is only read. Without it, a demo is
run first. Only the first day's clips are used: later ones were made under the federated policy.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.runtime import PolicyRuntime
from covey.lab.demo.story import demo
from covey.server import refinement, releases
from covey.server.clips import data_engine
from covey.server.clips.curation.catalogue import ClipFilter
from covey.server.fleet import Fleet
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.training import teaching
from covey.simulation.training.refinement import Refining, refine

_STREAM = 0x5EF1  # of episodes that no training or gate has met

# Each arm's start, and how it departs from the default settings.
_ARMS: dict[str, tuple[str, dict[str, float] | None]] = {
    "base": ("base", None),
    "federated": ("federated", None),
    "refined": ("base", {}),
    "both": ("federated", {}),
    "refined, PPO alone": ("base", {"corrections": 0}),
    "refined, with the simulated teleoperator": ("base", {"teleoperator": 1}),
}


def compare(*, quick: bool) -> dict[str, Any]:
    if folder := os.environ.get("COVEY_FLEET"):
        return measure(Path(folder), quick)
    with tempfile.TemporaryDirectory() as scratch:
        demo(out := Path(scratch, "demo"), 7, quick=quick)
        return measure(out, quick)


def measure(folder: Path, quick: bool) -> dict[str, Any]:
    fleet, episodes = Fleet(folder), 2 if quick else 60
    robot, usable = data_engine.simulated(fleet), data_engine.usable_clips(fleet)
    first_day = min(clip.day for clip in usable)
    from_clips = list(refinement.clip_scenarios(fleet, ClipFilter(until=first_day)).values())
    starts = {
        "base": releases.policy(fleet, 1),
        "federated": (folder / "candidate.onnx").read_bytes(),
    }
    scenarios, rng = robot.all_scenarios, np.random.default_rng(_STREAM)
    conditions = [scenario.draw(rng) for scenario in scenarios for _ in range(episodes)]
    arms, succeeded = {}, {}
    for name, (start, changes) in _ARMS.items():
        print(name, file=sys.stderr)
        onnx, began_s = starts[start], time.process_time()
        if changes is not None:
            size = {"iterations": 2, "models": 4} if quick else {}
            settings = Refining.model_validate(changes | size)
            operator = teaching.operator(robot) if settings.teleoperator else None
            onnx = to_onnx(
                refine(robot, from_onnx(onnx), from_clips, settings, teleoperator=operator)
            )
        cpu_s, rng = time.process_time() - began_s, np.random.default_rng([_STREAM, 1])
        outcomes = run_episodes(robot, PolicyRuntime(onnx), conditions, rng)
        succeeded[name] = now = outcomes.succeeded.reshape(-1, episodes)
        before = succeeded[start]
        arms[name] = {
            "success": round(float(now[1:].mean()), 3),
            "by_scenario": {
                scenario.name: int(row.sum()) for scenario, row in zip(scenarios, now, strict=True)
            },
            "against_its_start": {
                "won": int((now & ~before)[1:].sum()),
                "lost": int((before & ~now)[1:].sum()),
            },
            "cpu_s": round(cpu_s, 1),
        }
    return {
        "episodes_a_scenario": episodes,
        "clips": {"sent": sum(clip.day == first_day for clip in usable), "used": len(from_clips)},
        "corrected_steps": sum(len(scenario.corrections[0]) for scenario in from_clips),
        "arms": arms,
    }
