"""What one episode says in a survey: a vector that is clipped, noised and charged like any other.

Surveys find the scale of the data where no public normaliser exists.
"""

import numpy as np

from covey.core.task import Examples
from covey.core.values import Array
from covey.privacy.protocol import Survey

OCTAVES = np.arange(-16, 17)
VOTES = 3  # on the size of the inputs, of the targets, and of the targets less the inputs


def size(survey: Survey) -> int:
    return VOTES * len(OCTAVES) if survey.statistic == "magnitudes" else len(survey.centre)


def row(survey: Survey, examples: Examples) -> Array:
    inputs, targets = (each.astype(np.float64) for each in (examples.inputs, examples.targets))
    if survey.statistic == "magnitudes":
        width = targets.shape[1]
        residual = targets - inputs[:, :width] if width <= inputs.shape[1] else targets
        return np.concatenate([_vote(each) / VOTES**0.5 for each in (inputs, targets, residual)])
    offsets = (inputs - survey.centre) / survey.radius
    if survey.statistic == "mean":
        return np.asarray(offsets.mean(axis=0))
    return np.asarray(np.sqrt(np.square(offsets).mean(axis=0)))


def _vote(values: Array) -> Array:
    """A 1 at the octave of the root mean square."""
    octave = np.log2(np.square(values).mean() + 1e-300) / 2
    return np.asarray(np.arange(len(OCTAVES)) == np.abs(OCTAVES - octave).argmin(), dtype=float)
