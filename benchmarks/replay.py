"""Fit the friction of slippery floors to noisy two-second clips of the quadruped."""

import time
from datetime import UTC, datetime

import numpy as np

from benchmarks.sample_clips import clip_of
from covey.client.settings import ClipSettings
from covey.core.episode import ACTION, Episode, EpisodeHeader
from covey.core.events import Event
from covey.core.runtime import PolicyRuntime
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.replay import fitting
from covey.simulation.robot import BASE_FILE, TEACHER_FILE
from covey.simulation.training.teaching import teleoperator

SEED = 7001
SLIPPERY, GRIPPY = (0.04, 0.15), (0.6, 1.0)


def compare(*, quick: bool) -> dict[str, object]:
    robot, rng, count = load_robot("quadruped"), np.random.default_rng(SEED), 1 if quick else 30
    true = np.concatenate([rng.uniform(*SLIPPERY, count), rng.uniform(*GRIPPY, count // 3)])
    ran = run_episodes(
        robot,
        PolicyRuntime((robot.policies / BASE_FILE).read_bytes()),
        [{"friction": friction} for friction in true],
        rng,
        operator=teleoperator(robot, (robot.policies / TEACHER_FILE).read_bytes()),
        record=True,
    )
    fits, cpu_s = [], []
    for log in ran.logs:
        at_s = min((len(log[ACTION]) - 1) / robot.contract.control_hz, 2.0)
        event = Event(kind="near_fall", priority="high", start_s=at_s, end_s=at_s, onset_s=at_s)
        episode = Episode(EpisodeHeader(started=datetime.now(UTC)), log)
        clip = clip_of(episode, event, robot.contract, ClipSettings(before_s=1.5, after_s=0.5))
        started = time.process_time()
        fits.append(fitting.fit(robot, clip))
        cpu_s.append(time.process_time() - started)
    found = np.array([fit.conditions["friction"] for fit in fits])
    misses = np.abs(found - true)[:count]
    return {
        "slippery_clips": count,
        "within_0.05": int((misses < 0.05).sum()),
        "undetermined": sum("friction" in fit.undetermined for fit in fits[:count]),
        "friction_error": {"median": np.median(misses), "largest": misses.max()},
        "grippy_clips": len(true) - count,
        "grippy_taken_for_slippery": int((found[count:] < 0.3).sum()),
        "matched": sum(fit.matches for fit in fits),
        "cpu_s_a_clip": {"median": np.median(cpu_s), "largest": max(cpu_s)},
    }
