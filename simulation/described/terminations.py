"""Follow a description's rules through many episodes at once."""

from collections.abc import Mapping

import numpy as np

from covey.core.policy.contract import PolicyContract
from covey.core.signals import ORIENTATION
from covey.core.values import Array
from covey.simulation.described.commands import CommandSchedule
from covey.simulation.described.description import TerminationRule

_RECENT_S = 0.25


class TerminationManager:
    """A rule holds before its window opens, unless it must `ever` hold. NaN breaks it.

    A rule that reads a command starts afresh, with its window, each time that the command changes.
    """

    def __init__(
        self,
        rule: TerminationRule,
        contract: PolicyContract,
        slots: int,
        commands: Mapping[str, CommandSchedule],
    ) -> None:
        self.rule, self._contract = rule, contract
        self._commands = [commands[name] for name in rule.reads if name in commands]
        self.holds = np.zeros(slots, dtype=bool)  # under the present command
        self.held_before = np.ones(slots, dtype=bool)  # under each earlier one
        self._latest = np.zeros((2, slots, 1))  # the value, and `near`
        self._steps_counted = np.zeros((slots, 1))
        self._means = np.zeros((2, slots, 1))  # of the value, and of `near`

    def restart(self, slots: Array) -> None:
        self.held_before[slots] = True
        self._forget(slots)

    def is_open(self, steps: Array) -> Array:
        time_s = self._age(steps) / self._contract.control_hz
        return np.asarray((time_s > self.rule.after_s) & (time_s <= (self.rule.until_s or np.inf)))

    def update(self, channels: Mapping[str, Array], steps: Array, active: Array) -> None:
        if self._commands and (changed := active & (self._age(steps) == 0)).any():
            self.held_before[changed] &= self.holds[changed]
            self._forget(changed)
        rule, orientation = self.rule, channels.get(ORIENTATION)
        value = self._contract.read(rule, channels[rule.channel], orientation)
        value = value if rule.take is None else value[:, rule.take]
        pair = np.stack([value, np.zeros_like(value)])
        if rule.near:
            pair[1] = self._contract.read(rule.near, channels[rule.near.channel], orientation)
        is_open = self.is_open(steps) & active
        self._latest = pair
        self._steps_counted += is_open[:, None]
        if rule.over in ("mean", "recent"):
            rate = 1 / np.maximum(self._steps_counted, 1)
            if rule.over == "recent":
                rate = np.maximum(rate, min(1 / (_RECENT_S * self._contract.control_hz), 1))
            self._means = self._means + np.where(is_open[:, None], rate * (pair - self._means), 0)
            pair = self._means
        measure, low, high = self._measure(pair)
        holds = (measure >= low) & (measure <= high)
        if rule.over in ("always", "ever"):
            holds = self.holds & holds if rule.over == "always" else self.holds | holds
        self.holds = np.where(is_open, holds, self.holds)

    @property
    def closeness(self) -> Array:
        """Of the last step alone: 1 at best, and 0 far outside the bounds."""
        rule, (measure, low, high) = self.rule, self._measure(self._latest)
        is_bounded_below = self._is_signed(self._latest) or rule.at_least is not None
        best = np.clip(measure, low, high) if is_bounded_below else 0.0
        scale = np.abs(low if rule.at_most is None else high)
        closeness = 1 / (1 + np.square((measure - best) / np.maximum(scale, 0.01)))
        return np.asarray(np.nan_to_num(closeness))

    def _age(self, steps: Array) -> Array:
        return np.asarray(np.min([steps, *(command.age(steps) for command in self._commands)], 0))

    def _forget(self, slots: Array) -> None:
        self.holds[slots] = self.rule.over != "ever"
        self._steps_counted[slots] = self._means[:, slots] = 0

    def _is_signed(self, pair: Array) -> bool:
        return self.rule.near is None and pair.shape[2] == 1

    def _measure(self, pair: Array) -> tuple[Array, float, Array]:
        """What the rule bounds, and its two bounds."""
        rule, (value, near) = self.rule, pair
        measure = value[:, 0] if self._is_signed(pair) else np.linalg.norm(value - near, axis=1)
        low = -np.inf if rule.at_least is None else rule.at_least
        high = np.inf if rule.at_most is None else rule.at_most
        return measure, low, high + rule.plus_share * np.linalg.norm(near, axis=1)
