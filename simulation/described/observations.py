"""Make observations from channels by a contract's sources, as a log's reader does."""

from collections.abc import Mapping

import numpy as np

from covey.core.episode import ACTION, OBSERVATION
from covey.core.policy.contract import PolicyContract, Source
from covey.core.signals import JOINT_TARGET, ORIENTATION
from covey.core.values import Array
from covey.simulation.episodes.faults import is_last_action


class ObservationManager:
    """Before an episode's start, a term with `steps_ago` repeats its first value."""

    def __init__(self, contract: PolicyContract, slots: int) -> None:
        self._contract, terms = contract, contract.observation
        self._sources = {term.name: term.origin for term in terms}
        self._past = {  # oldest first
            term.name: np.zeros((term.origin.steps_ago, slots, len(term.offset)))
            for term in terms
            if term.origin.steps_ago
        }
        self._just_started = np.ones(slots, dtype=bool)
        self.action_scale = np.array([actuator.scale for actuator in contract.actuators])
        used = [source.channel for source in self._sources.values()]
        used += [
            ORIENTATION for source in self._sources.values() if source.transform == "body_frame"
        ]
        used += [channel.name for channel in contract.clip_channels if channel.name != OBSERVATION]
        self.used = list(dict.fromkeys(used))

    def observation(self, channels: Mapping[str, Array]) -> Array:
        parts = {name: self._read(source, channels) for name, source in self._sources.items()}
        for name, past in self._past.items():
            parts[name] = np.where(self._just_started[:, None], parts[name], past[0])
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
            past[:, slots] = observation[self._contract.columns(name)]
        self._just_started[slots] = False

    def channels_in(self, observation: Array) -> dict[str, Array]:
        """The whole channels that one observation shows, and under ACTION the last action."""
        channels = {}
        for name, source in self._sources.items():
            values = observation[self._contract.columns(name)]
            if source.columns is not None:
                continue
            if is_last_action(source):
                channels[ACTION] = values
            elif not source.steps_ago and not source.transform:
                channels[source.channel] = values
        return channels

    def _read(self, source: Source, channels: Mapping[str, Array]) -> Array:
        return self._contract.read(source, channels[source.channel], channels.get(ORIENTATION))
