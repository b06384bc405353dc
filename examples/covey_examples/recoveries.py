"""A task: learn from the first moments of each takeover, with a loss that forgives outliers.

[task]
name = "recoveries"
steps = 20
"""

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import huber_loss

from covey.core.episode import ACTION, OPERATOR, Episode
from covey.core.task import Examples, Task


class Recoveries(Task):
    # Fields are the task's options. Covey checks them when it reads the run file.
    steps: PositiveInt = 20
    outlier: PositiveFloat = 0.5

    def examples(self, episode: Episode) -> Examples:
        # Use only this episode: keep no state, and read no statistic of the others.
        helped = episode.channels[OPERATOR][:, 0] > 0
        rows = np.arange(len(helped))
        last_alone = np.maximum.accumulate(np.where(helped, -1, rows))
        early = helped & (rows - last_alone <= self.steps)
        return self.examples_at(episode, rows[early], episode.channels[ACTION][early])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return huber_loss(outputs, targets, reduction="none", delta=self.outlier).sum(dim=1)
