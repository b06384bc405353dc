"""Recorded episodes of one robot, from any format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

from covey.core.data.columns import Columns
from covey.core.episode import ACTION, OBSERVATION, Episode, EpisodeHeader
from covey.core.policy.contract import PolicyContract

MAX_VALUES = 2**29  # 2 GiB, which are held in memory
UNDATED = EpisodeHeader(started=datetime.fromtimestamp(0, UTC))


@dataclass(frozen=True)
class Dataset:
    hardware: str
    control_hz: float
    state_names: list[str]
    action_names: list[str]
    episodes: dict[int, Episode]  # by their number in the dataset, in order
    warnings: list[str]
    classes: list[str] = field(default_factory=list)  # where an action is one of these words
    given_contract: PolicyContract | None = None  # where one built the episodes from logs

    @property
    def contract(self) -> PolicyContract:
        if self.given_contract:
            return self.given_contract
        names = [f"{self.action_names[0]}={label}" for label in self.classes] or self.action_names
        return Columns(
            hardware=self.hardware,
            control_hz=self.control_hz,
            state_names=tuple(self.state_names),
            action_names=tuple(names),
        ).contract

    def constant_columns(self) -> list[str]:
        """A warning for the state and for the action, if any of their columns never changes."""
        found = []
        for channel, names in (OBSERVATION, self.state_names), (ACTION, self.action_names):
            values = [episode.channels[channel] for episode in self.episodes.values()]
            moves = np.any([(value != values[0][0]).any(axis=0) for value in values], axis=0)
            if still := [name for name, moved in zip(names, moves, strict=True) if not moved]:
                listed = ", ".join(still[:6]) + (", ..." if len(still) > 6 else "")
                found.append(
                    f"{channel}: {len(still)} of {len(names)} columns never change ({listed})"
                )
        return found


def cut(episodes: Sequence[Episode], steps: int) -> list[Episode]:
    """Pieces of a fixed number of rows, whatever happens in them."""
    return [
        Episode(
            episode.header, {name: rows[at : at + steps] for name, rows in episode.channels.items()}
        )
        for episode in episodes
        for at in range(0, len(episode.channels[ACTION]), steps)
    ]
