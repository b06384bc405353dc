"""The channels that follow from an episode's time: commands and clocks."""

import numpy as np

from covey.core.policy.contract import PolicyContract
from covey.core.values import Array
from covey.simulation.described.description import ClockChannel, CommandChannel


class CommandSchedule:
    """One command's values through each slot's episode.

    They are all drawn at the start, so they do not depend on what the robot does. The last value
    lasts to the episode's end, and so is never shorter than the others.
    """

    def __init__(self, command: CommandChannel, contract: PolicyContract, slots: int) -> None:
        self._ranges, steps = np.array(command.ranges), contract.episode_steps or 1
        self._period = steps
        if command.every_s:
            self._period = round(min(command.every_s * contract.control_hz, steps))
        self._values = np.zeros((slots, steps // self._period, len(self._ranges)))

    def draw(self, slots: Array, rng: np.random.Generator) -> None:
        low, high = self._ranges.T
        self._values[slots] = rng.uniform(low, high, self._values[slots].shape)

    def hold(self, slots: Array, value: Array) -> None:
        """Keep one value for the rest of the episode."""
        self._values[slots] = value

    def values(self, steps: Array) -> Array:
        return np.asarray(self._values[np.arange(len(steps)), self._index(steps)])

    def age(self, steps: Array) -> Array:
        """The control steps since the value last changed."""
        return np.asarray(steps - self._index(steps) * self._period)

    def _index(self, steps: Array) -> Array:
        return np.asarray(np.minimum(steps // self._period, self._values.shape[1] - 1))


def clock_values(clock: ClockChannel, time_s: Array, commands: dict[str, Array]) -> Array:
    """[slots, 2 * phases]. The phase goes on while the clock reads zero."""
    phases = (2 * np.pi * clock.hz * time_s)[:, None] + clock.phases_rad
    halves = [np.sin(phases), np.cos(phases)]
    values = np.hstack(halves if clock.first == "sine" else halves[::-1])
    if clock.zero_without:
        values[np.linalg.norm(commands[clock.zero_without], axis=1) < clock.zero_below] = 0
    return values


def clock_time_s(clock: ClockChannel, values: Array) -> float:
    """The earliest time at which a clock gives these values."""
    halves = values.reshape(2, -1)[:, 0]
    phase = np.arctan2(*(halves if clock.first == "sine" else halves[::-1]))
    return float((phase - clock.phases_rad[0]) / (2 * np.pi) % 1 / clock.hz)
