"""Clips of simulated robots, for the tests of replay."""

import numpy as np

from benchmarks.sample_clips import clip_of
from covey.client.settings import ClipSettings
from covey.core.episode import ACTION, Episode
from covey.core.events import Event
from covey.core.runtime import PolicyRuntime
from covey.simulation import terrain
from covey.simulation.episodes import faults
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.robot import BASE_FILE, TEACHER_FILE
from covey.simulation.training import teaching
from tests.support import episode


def base_of(robot):
    return PolicyRuntime((robot.policies / BASE_FILE).read_bytes())


def operator_of(robot):
    return teaching.teleoperator(robot, (robot.policies / TEACHER_FILE).read_bytes())


def clips_in(robot, sites, seed, *, policy=None, seconds=2.0, mapped=False):
    """One from each site: of its fall, or else of its third second."""
    rng, hz = np.random.default_rng(seed), robot.contract.control_hz
    ran = run_episodes(robot, policy or operator_of(robot), sites, rng, record=True, film=True)
    for site, log, states, fell in zip(sites, ran.logs, ran.states, ran.fell, strict=True):
        at_s = (len(log[ACTION]) - 1) / hz if fell else 2.0
        kind = "fall" if fell else "near_fall"
        event = Event(kind=kind, priority="critical", start_s=at_s, end_s=at_s, onset_s=at_s)
        limits = ClipSettings(before_s=0.75 * seconds, after_s=0.25 * seconds)
        clip = clip_of(Episode(episode(0).header, log), event, robot.contract, limits)
        if mapped:
            first = round(at_s * hz) - clip.header.event_row
            model = robot.model(faults.physical(site))
            clip = terrain.with_height_map(clip, model, states[first], side=80)
        yield clip
