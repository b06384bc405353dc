"""Recorded episodes of one robot, from any format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

from covey.core.data.columns import Columns
from covey.core.episode import ACTION, OBSERVATION, Episode, EpisodeHeader
from covey.core.pictures import rows_of
from covey.core.policy.contract import Camera, PolicyContract
from covey.core.text.names import short_list

MAX_VALUES = 2**29  # 2 GiB of states and actions, which are held in memory. Pictures are not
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
    cameras: tuple[Camera, ...] = ()  # that the episodes have a channel for

    @property
    def columns(self) -> Columns:
        return Columns(
            hardware=self.hardware,
            control_hz=self.control_hz,
            state_names=tuple(self.state_names),
            action_names=tuple(self.action_names),
        )

    @property
    def contract(self) -> PolicyContract:
        if self.given_contract:
            return self.given_contract
        return self.columns.contract.model_copy(update={"cameras": self.cameras})

    def constant_columns(self) -> list[str]:
        """A warning for the state and for the action, if any of their columns never changes."""
        warnings = []
        for channel, names in (OBSERVATION, self.state_names), (ACTION, self.action_names):
            values = [episode.channels[channel] for episode in self.episodes.values()]
            changes = np.any([(value != values[0][0]).any(axis=0) for value in values], axis=0)
            if constant := [names[column] for column in np.flatnonzero(~changes)]:
                count = f"{len(constant)} of {len(names)}"
                warnings.append(f"{channel}: {count} columns never change ({short_list(constant)})")
        return warnings


def cut(episodes: Sequence[Episode], steps: int) -> list[Episode]:
    """Pieces of a fixed number of rows, whatever happens in them."""
    pieces = []
    for episode in episodes:
        for start in range(0, len(episode.channels[ACTION]), steps):
            piece = slice(start, start + steps)
            channels = {name: rows_of(rows, piece) for name, rows in episode.channels.items()}
            pieces.append(Episode(episode.header, channels))
    return pieces
