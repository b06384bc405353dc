"""Answer a job with no robots: exact sums, and simulated noise."""

import numpy as np

from covey.privacy.jobs.base import Sum
from covey.privacy.jobs.evaluation import Evaluation


def answered(job, episodes, noise, rng, counts=None, rows=None):
    """`counts` says how often each episode takes part. `rows` caches vectors between calls."""
    sums, rows = [], {} if rows is None else rows
    while len(sums) < job.sums and (query := job.next_query(sums)) is not None:
        size = job.size(query)
        if (key := str(query)) not in rows:
            found = [job.contribution(episode, query) for episode in episodes]
            vectors = np.reshape(
                [np.zeros(size) if its is None else its for its in found], (-1, size)
            )
            rows[key] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1)
        total = rows[key].sum(axis=0) if counts is None else counts @ rows[key]
        sums.append(Sum(query, total + noise * rng.standard_normal(size), noise, 10))
    return job.result(sums)


def remembering(job):
    """The same evaluation, which runs its policies on each episode only once."""
    known = {}

    class Remembering(Evaluation):
        def errors(self, episode):
            if id(episode) not in known:
                known[id(episode)] = super().errors(episode)
            return known[id(episode)]

    return Remembering(**{name: getattr(job, name) for name in Evaluation.model_fields})
