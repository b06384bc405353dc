"""A federated job: in what share of episodes does each joint move? Run it with

covey ask joint-use --option joints=26
"""

from collections.abc import Sequence

import numpy as np

from covey.core.episode import ACTION, Episode
from covey.core.values import Array
from covey.privacy.jobs.base import Job, Query, Sum


class JointUse(Job):
    joints: int
    least_travel: float = 0.1  # in the action's units

    def size(self, query: Query) -> int:
        return self.joints + 1

    def contribution(self, episode: Episode, query: Query) -> Array:
        """A 1 for each joint that moved, and one for the episode, scaled to length 1 at most."""
        moved = np.ptp(episode.channels[ACTION], axis=0) >= self.least_travel
        return np.asarray(np.append(moved, True) / np.sqrt(self.joints + 1))

    def result(self, sums: Sequence[Sum]) -> dict[str, object]:
        scale = np.sqrt(self.joints + 1)
        *moved, episodes = sums[0].total * scale
        shares = np.clip(np.array(moved) / max(episodes, 1), 0, 1)
        return {"episodes": episodes, "shares": shares.round(2), "noise": sums[0].noise * scale}
