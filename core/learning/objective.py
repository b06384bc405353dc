"""One episode's examples, loss and gradient under a model. Robots and simulations both use it.

Nothing carries from one episode to the next: no recurrent state, no buffer or attribute of a
user's module, and no position in a stream of random numbers.
"""

import copy
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.learning.windows import Window, WindowedModule, choose_windows
from covey.core.model.graph.module import GraphModule
from covey.core.model.inputs import InputRows
from covey.core.model.trainable import model_for
from covey.core.policy.spec import USUAL_WINDOW, FactorySpec, ModelSpec
from covey.core.task import Examples, ExampleTensors, Task
from covey.core.values import Array

_ENCODING_BATCH = 32
_BATCH_VALUES = 2**22  # of the inputs that pass through a model at once


@dataclass(frozen=True)
class Sequences:
    """What a recurrent policy needs beside an episode's examples."""

    history: Array  # the inputs of every run of the policy, from the episode's start
    windows: list[Window]
    steps: Array  # the row of `history` for each example


@dataclass(frozen=True)
class EncodedEpisode:
    """An episode's chosen examples, after any frozen layers at the front of the model."""

    examples: ExampleTensors
    sequences: Sequences | None = None

    @property
    def nbytes(self) -> int:
        history = self.sequences.history.shape if self.sequences else (0,)
        tensors = self.examples.inputs, self.examples.targets
        return sum(tensor.nbytes for tensor in tensors) + 4 * int(np.prod(history))


class Objective:
    """What a task makes of single episodes under a model. Load `model` with weights before use.

    An episode gives at most `examples` examples, and a recurrent policy takes them in windows of
    `window` steps. `seed` gives the seed of each pass through a user's module or loss.

        objective = Objective(spec, task, examples=64)
        objective.model.load(weights)
        if encoded := objective.encode(episode):
            gradient = objective.gradient(encoded)
    """

    def __init__(
        self,
        spec: ModelSpec,
        task: Task,
        examples: int,
        window: int = USUAL_WINDOW,
        seed: Callable[[], int] = lambda: secrets.randbits(63),
    ) -> None:
        self.model, self._task, self._seed = model_for(spec), task, seed
        self._examples, self._window = examples, window
        self._is_users_module = isinstance(spec, FactorySpec)
        self._owns_loss = type(task).episode_loss is not Task.episode_loss
        module = self.model.module
        has_memory = isinstance(module, GraphModule) and module.has_memory
        self._recurrent = module if isinstance(module, GraphModule) and has_memory else None

    def encode(self, episode: Episode) -> EncodedEpisode | None:
        """Choose an episode's examples. None if it has none. It does not depend on the weights."""
        examples, sequences = self._task.examples(episode), None
        if self._recurrent:
            examples, sequences = self._in_windows(self._recurrent, episode, examples)
        else:
            examples = examples.spread(self._examples)
        if not len(examples.inputs):
            return None
        if self._owns_loss or not len(self.model.front):
            inputs = torch.tensor(examples.inputs, dtype=torch.float32)
        else:
            inputs = self._through_front(examples.inputs)
        targets = torch.tensor(examples.targets, dtype=torch.float32)
        mask = None if examples.mask is None else torch.tensor(examples.mask, dtype=torch.bool)
        return EncodedEpisode(ExampleTensors(inputs, targets, mask), sequences)

    def loss(self, episode: EncodedEpisode) -> Tensor:
        """The episode's loss, in the model's scale, as a function of `model.trained`."""
        with self._own_randomness():
            return torch.stack(list(self._loss_parts(episode))).sum()

    def score(self, episode: EncodedEpisode) -> float:
        """The episode's loss, without a gradient."""
        with torch.no_grad():
            return float(self.loss(episode))

    def gradient(self, episode: EncodedEpisode) -> Array:
        """The gradient [parameters] of the episode's loss."""
        with self._own_randomness():
            gradients = map(self.model.gradient, self._loss_parts(episode))
            total = next(gradients)
            for gradient in gradients:
                total += gradient
        return total

    def _through_front(self, inputs: Array) -> Tensor:
        front = copy.deepcopy(self.model.front) if self._is_users_module else self.model.front
        batch = min(_rows_at_once(inputs[0].size), _ENCODING_BATCH)
        with torch.no_grad(), self._own_randomness():
            batches = torch.split(torch.tensor(inputs, dtype=torch.float32), batch)
            return torch.cat([front(rows) for rows in batches])

    def _loss_parts(self, episode: EncodedEpisode) -> Iterator[Tensor]:
        """Terms that add up to the loss. Pictures pass a few at a time, to bound the memory."""
        examples, module = episode.examples, self._module_for(episode)
        count = len(examples.inputs)
        is_whole = self._owns_loss or episode.sequences
        batch = count if is_whole else _rows_at_once(examples.inputs[0].numel())
        for start in range(0, count, batch):
            part = examples.copy_of(slice(start, start + batch))  # a module may change its input
            share = len(part.inputs) / count
            yield self._task.episode_loss(module, part) * (share * self.model.loss_scale)

    def _module_for(self, episode: EncodedEpisode) -> nn.Module:
        if self._recurrent and (sequences := episode.sequences):
            block = _rows_at_once(sequences.history.shape[1])
            return WindowedModule(
                self._recurrent, sequences.history, sequences.windows, sequences.steps, block
            )
        module = self.model.module if self._owns_loss else self.model.rest
        if not self._is_users_module:
            return module
        # Whatever the pass changes, it changes in this copy. Gradients flow through the clones.
        return copy.deepcopy(module, {id(tensor): tensor.clone() for tensor in self.model.trained})

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """With one stream for all, what an episode drew would change what the next one draws."""
        if not (self._is_users_module or self._owns_loss):
            yield
            return
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed())
            yield

    def _in_windows(
        self, module: GraphModule, episode: Episode, examples: Examples
    ) -> tuple[Examples, Sequences]:
        """A policy that executes chunks runs, and so changes its state, only every few steps."""
        if examples.steps is None:
            raise InputError(
                "the policy has memory, so the task must say which step each example is from: "
                "return Examples(inputs, targets, steps)"
            )
        stride = module.stride
        runs, skipped = np.divmod(np.asarray(examples.steps, dtype=np.int64), stride)
        windows = choose_windows(runs[skipped == 0], self._window, self._examples)
        inside = np.zeros(len(runs), dtype=bool)
        for window in windows:
            inside |= (runs >= window.start) & (runs < window.stop)
        rows = np.flatnonzero(inside & (skipped == 0))
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), self._examples)).astype(int)]
        channels = [episode.channels[name] for name in self._task.inputs]
        history = InputRows(channels, stride * np.arange(windows[-1].stop if windows else 0))
        is_small = np.prod(history.shape) <= _BATCH_VALUES
        kept: Array = history[:] if is_small else history  # type: ignore[assignment]
        return examples.take(rows), Sequences(kept, windows, runs[rows])


def _rows_at_once(width: int) -> int:
    return max(_BATCH_VALUES // max(width, 1), 1)
