"""Turn a robot's selected episodes into its contribution to a job's sum.

Each episode is read alone, so none can reach another's vector. One that fails counts as empty,
because a failure that the server could see would tell it something about the episode.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from covey.core.episode import Episode
from covey.core.errors import RefusedError
from covey.core.system import plugins
from covey.core.values import Array
from covey.privacy.dp.clipping import clipped_sum
from covey.privacy.dp.messages import JobRequest
from covey.privacy.dp.noise import grid_steps, noised
from covey.privacy.dp.plan import Plan
from covey.privacy.jobs.base import MAX_SIZE, Job
from covey.privacy.randomness import Keystream

Reader: TypeAlias = Callable[[], Episode]
_Source = TypeVar("_Source")
_Result = TypeVar("_Result")


def job_of(request: JobRequest, plan: Plan) -> Job:
    """The installed job that a request names, if the session's consent covers it."""
    job: Job = plugins.configure("jobs", request.job)
    if job.purpose != plan.purpose:
        raise RefusedError(f"{request.job.name} needs consent to '{job.purpose}'")
    if not 0 < job.size(request.query) <= MAX_SIZE:
        raise RefusedError(f"a job's contribution has from 1 to {MAX_SIZE:,} values")
    if request.held_out and not plan.held_out:
        raise RefusedError("this session holds out no episodes")
    return job


def contribute(
    job: Job, request: JobRequest, plan: Plan, readers: Sequence[Reader], stream: Keystream
) -> Array:
    """The sum of the episodes' clipped vectors, with this robot's noise in it."""
    size = job.size(request.query)
    total = np.zeros(size)

    def clipped(episode: Episode) -> Array | None:
        if (vector := job.contribution(episode, request.query)) is None:
            return None
        row = np.asarray(vector, dtype=float).reshape(size)
        return row if np.square(row).sum() <= 1 else clipped_sum(row[None], 1.0)[0]

    with np.errstate(all="ignore"):
        for row in isolated(clipped, counted(plan, readers)):
            total += row
    return with_noise(total * plan.episode_weight(request.held_out), plan, stream)


def counted(plan: Plan, readers: Sequence[Reader]) -> Iterator[Episode]:
    """Read the episodes whose content passes the plan's filter."""
    return isolated(lambda read: _if_counted(plan, read()), readers)


def _if_counted(plan: Plan, episode: Episode) -> Episode | None:
    return episode if plan.filter.counts(episode) else None


def with_noise(vector: Array, plan: Plan, stream: Keystream) -> Array:
    if not (deviation := plan.robot_noise):
        return vector
    return noised(vector, deviation, plan, stream) / grid_steps(plan)


def isolated(
    work: Callable[[_Source], _Result | None], episodes: Iterable[_Source]
) -> Iterator[_Result]:
    """Do the work for each episode, and pass over those for which it fails or gives None."""
    for episode in episodes:
        try:
            result = work(episode)
        except Exception as error:
            logging.getLogger(__name__).warning("an episode counts as empty: %r", error)
        else:
            if result is not None:
                yield result
