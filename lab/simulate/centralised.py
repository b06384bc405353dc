"""The baseline of a simulation: the same network, trained in one place and without privacy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from covey.core.episode import Episode
from covey.core.learning.objective import EncodedEpisode, Objective
from covey.core.model.trainable import model_for
from covey.core.pictures import as_pictures
from covey.core.policy.spec import GraphSpec, MlpSpec
from covey.core.system.progress import Progress
from covey.core.system.threads import one_thread
from covey.core.task import Examples, ExampleTensors, Task
from covey.core.values import Array
from covey.lab.simulate.settings import SimulatedRun
from covey.server.training.normaliser import NewModelSpec
from covey.server.training.optimiser import InitialModel
from covey.simulation.training.imitation import minimise

STEPS = 4000
_LABEL = "Training the centralised baseline"
_LEARNING_RATE = 3e-3
_KEPT_BYTES = 2**29  # of encoded episodes. The others are read again for each of their steps
_SAMPLED_VALUES = 2**25  # of pictures, for a new perceptron's normaliser


def train_centralised(
    start: InitialModel | NewModelSpec,
    task: Task,
    episodes: Sequence[Episode],
    run: SimulatedRun,
    progress: Progress,
) -> InitialModel:
    """Train by Adam, on batches of all the frames where those fit in memory and stand alone."""
    progress(_LABEL, 0, 1)
    rng = np.random.default_rng(run.simulation.seed or 0)
    examples = [task.examples(episode) for episode in episodes]
    has_pictures = any(as_pictures(rows) is not None for rows in episodes[0].channels.values())
    if isinstance(start, NewModelSpec):
        most = max(_SAMPLED_VALUES // (start.inputs * len(episodes)), 2)
        sample = [part.spread(most) for part in examples] if has_pictures else examples
        architecture = _exactly_normalised(start, _joined(sample))
        start = InitialModel(model=architecture, weights=architecture.initial_weights(rng))
    owns_loss = type(task).episode_loss is not Task.episode_loss
    with one_thread():
        if has_pictures or owns_loss or isinstance(start.model, GraphSpec):
            weights = _by_episodes(start, task, episodes, run, rng, progress)
        else:
            weights = _by_frames(start, task, _joined(examples), rng)
    progress(_LABEL, 1, 1)
    return InitialModel(model=start.model, weights=weights)


def _by_frames(
    start: InitialModel, task: Task, examples: Examples, rng: np.random.Generator
) -> Array:
    model = model_for(start.model)
    model.load(start.weights)
    tensors = ExampleTensors(
        model.encode(examples.inputs),
        torch.tensor(examples.targets, dtype=torch.float32),
        None if examples.mask is None else torch.tensor(examples.mask, dtype=torch.bool),
    )

    def loss(rows: Tensor) -> Tensor:
        return task.episode_loss(model.rest, tensors.copy_of(rows)) * model.loss_scale

    minimise(loss, model.trained, len(examples.inputs), rng, STEPS)
    return model.weights()


def _by_episodes(
    start: InitialModel,
    task: Task,
    episodes: Sequence[Episode],
    run: SimulatedRun,
    rng: np.random.Generator,
    progress: Progress,
) -> Array:
    """A step for each episode in each round, so it takes about as long as the robots did."""
    objective = Objective(
        start.model, task, run.examples, run.window, seed=lambda: int(rng.integers(2**63))
    )
    units = 1.0 if objective.model.weight_scales is None else objective.model.weight_scales
    steps, moved = min(run.rounds * len(episodes), STEPS), torch.zeros(len(start.weights))
    adam = torch.optim.Adam([moved], _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    kept, room_bytes = dict[int, EncodedEpisode](), _KEPT_BYTES
    for step, index in enumerate(rng.integers(len(episodes), size=steps).tolist()):
        if not (encoded := kept.get(index) or objective.encode(episodes[index])):
            continue
        if index not in kept and encoded.nbytes <= room_bytes:
            kept[index], room_bytes = encoded, room_bytes - encoded.nbytes
        objective.model.load(start.weights + units * moved.numpy())
        moved.grad = torch.from_numpy(units * objective.gradient(encoded))
        adam.step()
        schedule.step()
        progress(_LABEL, step, steps)
    return np.asarray(start.weights + units * moved.numpy())


def _joined(examples: Sequence[Examples]) -> Examples:
    masks = [part.mask for part in examples if part.mask is not None]
    return Examples(
        np.concatenate([part.inputs for part in examples]),
        np.concatenate([part.targets for part in examples]),
        mask=np.concatenate(masks) if len(masks) == len(examples) else None,
    )


def _exactly_normalised(spec: NewModelSpec, examples: Examples) -> MlpSpec:
    inputs, targets = examples.inputs, examples.targets
    spread, sizes = inputs.std(axis=0, dtype=np.float64), {False: 1.0}
    if spec.regression:
        sizes = {False: _root_mean_square(targets)}
        if spec.outputs == targets.shape[1] <= spec.inputs:
            sizes[True] = _root_mean_square(targets.astype(float) - inputs[:, : spec.outputs])
    residual = min(sizes, key=sizes.__getitem__)
    return MlpSpec(
        input_offset=tuple(inputs.mean(axis=0, dtype=np.float64)),
        input_scale=tuple(1 / np.maximum(spread, 0.05 * spread.mean() or 1.0)),
        hidden=spec.hidden,
        outputs=spec.outputs,
        output_scale=sizes[residual] or 1.0,
        residual=residual,
    )


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))
