"""Improve a perceptron's last layer within a small subspace, by as much as the evidence allows.

Public episodes give the directions in which the layer's inputs and errors vary most. With the
inputs whitened, the best change is minus the mean gradient, so each round is one more noisy
measurement of it. The change that is made is its posterior mean, under a prior whose width is
fitted to those measurements. So it shrinks as noise, or a lack of episodes, outweighs the signal.
"""

from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from covey.core.errors import InputError, use
from covey.core.model.mlp import Mlp
from covey.core.model.whitening import Whitening
from covey.core.policy.spec import MlpSpec, ModelSpec
from covey.core.task import Task
from covey.core.values import Array
from covey.strategies.base import Guidance, PublicData, Round, Strategy
from covey.strategies.preconditioner import widened

_JITTER = 0.5  # of each input's spread, and more for under three episodes
_EQUALISING = 0.2  # the power that scales small errors up towards large ones, before clipping
_PRIOR = 4.0  # the widest prior, over the variance that the public episodes left in the policy
_WIDTHS = np.logspace(-3, 0, 25)  # the shares of it that are tried
_FIT_TOLERANCE = 1.0  # the narrowest prior is taken that fits within one standard error of the best


class Subspace(Strategy):
    """For imitation with a few public episodes. It has no learning rate."""

    local_steps: Literal[1] = 1
    local_learning_rate: Literal[1] = 1
    decay: Literal[False] = False
    precondition: Literal[True] = True
    input_directions: int = Field(default=48, ge=1, le=4096)
    output_directions: int = Field(default=12, ge=1, le=4096)

    counts_rows: ClassVar[bool] = True

    def guidance(
        self, model: ModelSpec, weights: Array, task: Task, public: PublicData | None
    ) -> Guidance:
        if not (public and public.examples and isinstance(model, MlpSpec)):
            raise InputError(
                "the strategy subspace needs a perceptron, and public episodes in which the task "
                "finds examples",
                use(
                    "add some with {}, or choose another strategy",
                    "public add",
                    advice="have some added, or choose another strategy",
                ),
            )
        network = Mlp(model, weights)
        jitter = _JITTER * max(1, 3 / len(public.examples))
        inputs = self._input_directions(network, public.observations, jitter)
        values, vectors = np.linalg.eigh(_error_moments(network, task, public))
        values, vectors = values[::-1], vectors[:, ::-1]
        sizes = values[: self.output_directions] / (values[0] or 1.0) + 0.01
        stretch = sizes**-_EQUALISING
        outputs = vectors[:, : len(sizes)] * stretch
        frozen = [
            (np.zeros((size + 1, 0), np.float32), np.zeros((width, 0), np.float32))
            for size, width in model.layer_sizes[:-1]
        ]
        trained = inputs.astype(np.float32), outputs.astype(np.float32)
        # One episode's gradient has about this variance in each coordinate, over the squared norm.
        variance = np.repeat(sizes * stretch**2, inputs.shape[1])
        state = {
            "curvature": np.repeat(stretch**2, inputs.shape[1]),
            "variance": variance / variance.sum(),
            "public": np.array(len(public.examples)),
        }
        return Guidance(whitening=Whitening(model, [*frozen, trained]), state=state)

    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        """All is in the units of a gradient: `moved` is what the steps so far took off it."""
        moved = state.get("moved", np.zeros(len(update)))
        observed = {
            "updates": update.astype(float),
            "filled": np.array(round.filled),
            "noise": np.square([round.noise, round.filled_noise]),
            "asked_at": moved,
        }
        for name, value in observed.items():
            state[name] = state.get(name, 0.0) + value
        updates, filled, _, mean_moved = (state[name] / round.number for name in observed)
        noise, filled_noise = np.sqrt(state["noise"]) / round.number

        # Too high a count only makes the step smaller.
        filled = np.clip(filled + filled_noise, 1 / round.rows, 1.0)
        measured = mean_moved + updates / filled
        spread = state["variance"] * round.clip_norm**2
        others = max(filled * round.rows - 1, 1e-3)  # one episode cannot show what episodes share
        error = (noise / filled) ** 2 + spread / others
        priors = _WIDTHS[:, None] * _PRIOR * spread / state["public"]
        misfit = (np.log(priors + error) + measured**2 / (priors + error)).sum(axis=1)
        prior = priors[np.argmax(misfit <= misfit.min() + _FIT_TOLERANCE)]
        state["moved"] = prior / (prior + error) * measured
        return np.asarray((state["moved"] - moved) / state["curvature"])

    def _input_directions(self, network: Mlp, observations: Array, jitter: float) -> Array:
        """[features + 1, directions], scaled so that the features are white along them."""
        scale = np.abs(network.architecture.input_scale)
        spread = observations.std(axis=0) * scale
        spread = np.maximum(spread, 0.5 * np.sqrt(np.square(spread).mean()))
        spread = np.divide(spread, scale, out=np.zeros_like(spread), where=scale > 0)
        samples = widened(observations, jitter * spread, np.random.default_rng(0))
        with torch.no_grad():
            features = _features(network, samples).double().numpy()
        features = np.column_stack([features, np.ones(len(features))])
        values, vectors = np.linalg.eigh(features.T @ features / len(features))
        kept = min(self.input_directions, int((values > 1e-9 * values[-1]).sum()))
        values, vectors = values[::-1][:kept], vectors[:, ::-1][:, :kept]
        return np.asarray(vectors / np.sqrt(values + values[-1]))


def _features(network: Mlp, observations: Array) -> torch.Tensor:
    """What the last linear layer is given."""
    normalised = (torch.tensor(observations, dtype=torch.float32) - network.offset) * network.scale
    last_linear = -2 if network.architecture.squash else -1
    features: torch.Tensor = network.layers[:last_linear](normalised)
    return features


def _error_moments(network: Mlp, task: Task, public: PublicData) -> Array:
    """[outputs, outputs]: the second moments of the loss's gradient at the policy's outputs."""
    moments = []
    for examples in public.examples:
        outputs = torch.tensor(network.act(examples.inputs), requires_grad=True)
        loss = task.loss(outputs, torch.tensor(examples.targets, dtype=torch.float32)).sum()
        errors = torch.autograd.grad(loss, outputs)[0].double().numpy()
        moments.append(errors.T @ errors / len(errors))
    return np.asarray(np.mean(moments, axis=0))
