"""Improve a policy's last dense layer within a small subspace, by as much as the evidence allows.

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
from covey.core.learning.objective import Objective
from covey.core.model.blocks import blocks_of, layered_module
from covey.core.model.graph.module import GraphModule
from covey.core.model.mlp import Mlp
from covey.core.model.trainable import model_for
from covey.core.model.whitening import MatrixFactor, Whitening
from covey.core.policy.spec import ModelSpec
from covey.core.task import Task
from covey.core.values import Array
from covey.strategies.base import Guidance, PublicData, Round, Strategy
from covey.strategies.probing import affordable_episodes, layer_rows, probes

_JITTER = 0.5  # of each input's spread, and more for under three episodes
_EQUALISING = 0.2  # the power that scales small errors up towards large ones, before clipping
_PRIOR = 4.0  # the widest prior, over the variance that the public episodes left in the policy
_WIDTHS = np.logspace(-3, 0, 25)  # the shares of it that are tried
_LEAST_EFFECT = 0.01  # of a direction on the actions, as a share of the mean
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
        if not (public and public.episodes and public.can_guide(model)):
            raise InputError(
                "the strategy subspace needs a perceptron or an ONNX graph, and public episodes in "
                "which the task finds examples",
                use(
                    "add some with {}, or choose another strategy",
                    "public add",
                    advice="have some added, or choose another strategy",
                ),
            )
        module = layered_module(model)
        model_for(model).load(weights)
        if not module.dense_layers:
            raise InputError(
                "the strategy subspace trains a dense layer, and none of the weights that train "
                "is one; choose one under [trainable], or another strategy"
            )
        blocks, last = blocks_of(module), len(module.dense_layers) - 1
        features, to_actions = _last_layer(module, public)
        if blocks[last].bias_start is not None:
            features = np.column_stack([features, np.ones(len(features))])
        inputs = self._input_directions(features)
        errors = _error_moments(model, task, public)
        values, vectors = np.linalg.eigh(to_actions @ errors @ to_actions)
        values, vectors = values[::-1], vectors[:, ::-1]
        sizes = values[: self.output_directions] / (values[0] or 1.0) + 0.01
        stretch = sizes**-_EQUALISING
        outputs = to_actions @ vectors[:, : len(sizes)] * stretch
        factors = [
            (_factor(np.zeros((block.columns, 0))), _factor(np.zeros((block.rows, 0))))
            for block in blocks
        ]
        factors[last] = _factor(inputs), _factor(outputs)
        # One episode's gradient has about this variance in each coordinate, over the squared norm.
        variance = np.repeat(sizes * stretch**2, inputs.shape[1])
        state = {
            "curvature": np.repeat(stretch**2, inputs.shape[1]),
            "variance": variance / variance.sum(),
            "public": np.array(len(public.episodes)),
        }
        return Guidance(whitening=Whitening.of(model, factors), state=state)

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

    def _input_directions(self, features: Array) -> Array:
        """[features, directions], scaled so that the features are white along them."""
        values, vectors = np.linalg.eigh(features.T @ features / len(features))
        kept = min(self.input_directions, int((values > 1e-9 * values[-1]).sum()))
        values, vectors = values[::-1][:kept], vectors[:, ::-1][:, :kept]
        return np.asarray(vectors / np.sqrt(values + values[-1]))


def _factor(matrix: Array) -> MatrixFactor:
    return MatrixFactor(matrix.astype(np.float32))


def _last_layer(module: Mlp | GraphModule, public: PublicData) -> tuple[Array, Array]:
    """Samples of what it is given, and a matrix that puts its outputs in the actions' units."""
    spread = public.observations.std(axis=0)
    if isinstance(module, Mlp):  # its normaliser tells which inputs could vary more than they did
        scale = np.abs(module.architecture.input_scale)
        spread = np.maximum(spread * scale, 0.5 * np.sqrt(np.square(spread * scale).mean()))
        spread = np.divide(spread, scale, out=np.zeros_like(spread), where=scale > 0)
    jitter = _JITTER * max(1, 3 / len(public.episodes)) * spread
    features, moments, samples = [], [], 0
    for probe in probes(module, public.observations, public.lengths, jitter):
        inputs, errors = (rows.double().numpy() for rows in probe.layers[-1])
        features.append(inputs)
        moments.append(errors.T @ errors)
        samples += probe.samples
    if isinstance(module, Mlp):  # its outputs are the actions
        return np.concatenate(features), np.eye(module.architecture.outputs)
    values, vectors = np.linalg.eigh(np.sum(moments, axis=0) / samples)
    values = np.maximum(values, _LEAST_EFFECT * (values.mean() or 1.0))
    return np.concatenate(features), vectors / np.sqrt(values) @ vectors.T


def _error_moments(model: ModelSpec, task: Task, public: PublicData) -> Array:
    """[outputs, outputs]: the second moments of the loss's gradient at the layer's outputs."""
    module, moments = layered_module(model), []
    objective = Objective(model, task, public.examples, seed=lambda: 0)
    episodes = affordable_episodes(module, public.episodes)
    for episode in filter(None, map(objective.encode, episodes)):
        if isinstance(module, Mlp):
            outputs = [module(episode.examples.inputs)]
            loss = task.loss(outputs[0], episode.examples.targets).sum()
        else:
            with module.recording() as records:
                loss = objective.loss(episode) * len(episode.examples.inputs)
            outputs = [output for _, output in records[-1] if output.requires_grad]
        errors = layer_rows(torch.autograd.grad(loss, outputs, materialize_grads=True))
        moments.append((errors.double().T @ errors.double()).numpy() / len(episode.examples.inputs))
    return np.asarray(np.mean(moments, axis=0))
