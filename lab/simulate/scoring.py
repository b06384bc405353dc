"""How far a policy's actions are from those of held-out episodes."""

from collections.abc import Sequence

import numpy as np

from covey.core.data.episode_builder import holding
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.runtime import PolicyRuntime
from covey.core.task import Task
from covey.core.values import Array


class HeldOutEpisodes:
    """Gives the mean squared action error, or for discrete actions the share that are wrong.

    A policy that `can_play` runs through each episode as on a robot, with its state and its chunks.
    Any other is given the task's inputs, and judged by its first action.
    """

    def __init__(
        self, episodes: Sequence[Episode], contract: PolicyContract, task: Task, can_play: bool
    ) -> None:
        self._episodes, self._contract, self._task = episodes, contract, task
        self._can_play, self.actions = can_play, joined(episodes, ACTION)

    def of_policy(self, onnx: bytes) -> float:
        policy = PolicyRuntime(onnx)
        return self._error(np.concatenate([self._acted(policy, part) for part in self._episodes]))

    def of_usual_action(self, taught: Array) -> float:
        """Of always giving the mean of these actions, or the commonest."""
        if not self._task.discrete:
            return self._error(taught.mean(axis=0, keepdims=True))
        classes = self._classes(taught)
        return self._error(taught[classes == np.bincount(classes).argmax()][:1])

    def of_holding_position(self) -> float | None:
        states = joined(self._episodes, OBSERVATION)
        held = holding(self._contract, states)
        held = states if held is None and states.shape == self.actions.shape else held
        return None if held is None or self._task.discrete else self._error(held)

    def _acted(self, policy: PolicyRuntime, episode: Episode) -> Array:
        if self._can_play:
            return policy.play(episode.channels)
        outputs = policy(self._task.observe(episode))
        if self._task.discrete:
            return np.asarray(outputs.argmax(axis=1)[:, None])
        return outputs[:, : self.actions.shape[1]]

    def _error(self, guess: Array) -> float:
        with np.errstate(all="ignore"):
            if self._task.discrete and np.isfinite(guess).all():
                return float(np.mean(self._classes(guess) != self._classes(self.actions)))
            error = float(np.mean(np.square(guess - self.actions)))
        if not np.isfinite(error):
            raise RefusedError(
                "a policy's actions overflow; "
                "check the learning rates, and the data for huge values"
            )
        return error

    def _classes(self, actions: Array) -> Array:
        """The number of the nearest choice."""
        choices = np.array([choice.action for choice in self._contract.choices])
        distances = np.square(choices).sum(axis=1) - 2 * actions @ choices.T
        return np.asarray(distances.argmin(axis=1))


def joined(episodes: Sequence[Episode], channel: str) -> Array:
    return np.concatenate([episode.channels[channel] for episode in episodes], dtype=np.float64)
