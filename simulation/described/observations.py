"""Make observations from channels by a contract's sources, as a log's reader does."""

from collections.abc import Mapping

import numpy as np

from covey.core.episode import ACTION, OBSERVATION
from covey.core.policy.contract import PolicyContract, Source
from covey.core.policy.rotations import to_body
from covey.core.signals import JOINT_TARGET, ORIENTATION
from covey.core.values import Array
from covey.simulation.episodes.faults import is_last_action


class ObservationManager:
    """A frame from before an episode's start repeats the first value of its channel."""

    def __init__(self, contract: PolicyContract, slots: int) -> None:
        self._contract, terms = contract, contract.observation
        self._sources = {term.name: term.origin for term in terms}
        self._terms = {term.name: term for term in terms}
        self._past = {  # [steps, slots, size], oldest first, up to the last step
            term.name: np.zeros((depth, slots, term.size))
            for term in terms
            if (depth := term.frames[0].steps_ago)
        }
        self._just_started = np.ones(slots, dtype=bool)
        self.down = np.tile([0.0, 0.0, -1.0], (slots, 1))  # where gravity points in each slot
        used = [source.channel for source in self._sources.values()]
        used += [
            ORIENTATION for source in self._sources.values() if source.transform == "body_frame"
        ]
        used += [channel.name for channel in contract.clip_channels if channel.name != OBSERVATION]
        self.used = list(dict.fromkeys(used))

    def observation(self, channels: Mapping[str, Array]) -> Array:
        parts = {name: self._read(source, channels) for name, source in self._sources.items()}
        for name, past in self._past.items():
            history, present = self._terms[name].history, parts[name]
            earlier = np.where(self._just_started[:, None], present, past[:history])
            parts[name] = np.hstack([*earlier, present][:history])
        return np.concatenate(list(parts.values()), axis=1, dtype=np.float32)

    def advance(self, channels: Mapping[str, Array], action: Array) -> None:
        """`action` answers these channels, so a log would hold it in the same row."""
        row = {**channels, ACTION: action, JOINT_TARGET: self._contract.targets(action)}
        for name, past in self._past.items():
            if (started := self._just_started).any():
                past[:, started] = self._read(self._sources[name], channels)[started]
            past[:-1], past[-1] = past[1:], self._read(self._sources[name], row)
        self._just_started[:] = False

    def restart(self, slots: Array) -> None:
        self._just_started[slots] = True

    def resume(self, slots: Array, observation: Array) -> None:
        for name, past in self._past.items():
            frames = self._frames(name, observation)  # the newest stands in for any that it hides
            past[:, slots] = frames[np.minimum(np.arange(len(past)), len(frames) - 1), None]
        self._just_started[slots] = False

    def channels_in(self, observation: Array) -> dict[str, Array]:
        """The whole channels that one observation shows, and under ACTION the last action."""
        channels = {}
        for name, source in self._sources.items():
            values = self._frames(name, observation)[-1]
            if source.columns is not None:
                continue
            if is_last_action(source):
                channels[ACTION] = values
            elif not source.steps_ago and not source.transform:
                channels[source.channel] = values
        return channels

    def _frames(self, name: str, observation: Array) -> Array:
        return observation[self._contract.columns(name)].reshape(self._terms[name].history, -1)

    def _read(self, source: Source, channels: Mapping[str, Array]) -> Array:
        values = channels[source.channel]
        if source.transform == "gravity":  # a slope is a level floor under tilted gravity
            return to_body(values[:, source.columns or slice(None)], self.down)
        return self._contract.read(source, values, channels.get(ORIENTATION))
