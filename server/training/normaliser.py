"""Size a new policy to data that the server never sees, by what a survey found."""

from dataclasses import dataclass
from itertools import pairwise

from covey.core.errors import InputError
from covey.core.policy.spec import MAX_PARAMETERS, MlpSpec
from covey.privacy.jobs.survey import Normaliser

_NEGLIGIBLE = 1e-4  # of the targets' size


@dataclass(frozen=True, kw_only=True)
class NewModelSpec:
    """A perceptron that has yet to be given its normaliser and weights."""

    inputs: int
    outputs: int
    hidden: tuple[int, ...]
    regression: bool  # outputs are in the targets' units, and may be a change from the inputs
    seed: int
    holds: bool = False  # its first inputs are the action that holds position

    def __post_init__(self) -> None:
        layers = pairwise((self.inputs, *self.hidden, self.outputs))
        if (size := sum((inputs + 1) * outputs for inputs, outputs in layers)) > MAX_PARAMETERS:
            raise InputError(
                f"{size:,} parameters; the limit is {MAX_PARAMETERS:,}. Narrow `hidden`"
            )

    def sized(self, survey: Normaliser) -> MlpSpec:
        """If noise drowned the size of the change from holding position, it keeps to holding."""
        size, change = survey.target_size or 1.0, survey.residual_size
        if self.holds and change is None:
            change = _NEGLIGIBLE * size
        residual = False
        if change and self.regression and self.outputs <= self.inputs:
            residual = change < size or (self.holds and survey.target_size is None)
            size = change if residual else size
        return MlpSpec(
            input_offset=survey.centre,
            input_scale=tuple(1 / spread for spread in survey.spread),
            hidden=self.hidden,
            outputs=self.outputs,
            output_scale=size if self.regression else 1.0,
            residual=residual,
        )
