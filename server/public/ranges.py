"""The ranges of inputs and actions that a policy is held to, taken from the public episodes.

A few episodes cover little, so each value's range is widened on both sides by a multiple of its
span. A joint that barely moved may be posed elsewhere in the next episode, so no span counts as
less than the upper quartile of the spans in its observation term, or among the actions.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.policy.contract import PolicyContract
from covey.core.policy.manifest import Range
from covey.core.policy.spec import Policy
from covey.core.values import Array

# One step outside may call a person, while an action at its limit costs little, so inputs get more.
INPUT_MARGIN, ACTION_MARGIN = 1.0, 0.75
_ENOUGH_EPISODES = 3  # with fewer, the margins grow in proportion


def input_range(contract: PolicyContract, episodes: Sequence[Episode]) -> Range:
    """The observations that count as familiar. Outside them, `Controller.outside` is true."""
    low, high = _extremes(episodes, OBSERVATION)
    multiple = INPUT_MARGIN * _scarcity(episodes)
    for term in contract.observation:
        columns = contract.columns(term.name)
        low[columns], high[columns] = _widened(low[columns], high[columns], multiple)
    return _as_range(low, high)


def action_range(contract: PolicyContract, episodes: Sequence[Episode]) -> Range:
    """The limits that each action is clamped to. They lie within the contract's own limit."""
    low, high = _widened(*_extremes(episodes, ACTION), ACTION_MARGIN * _scarcity(episodes))
    limit = contract.action_limit or np.inf
    return _as_range(np.clip(low, -limit, limit), np.clip(high, -limit, limit))


def limited_to(policy: Policy, episodes: Sequence[Episode]) -> Policy:
    """The policy with the action range of these episodes, if any. The caller records their use."""
    if not episodes:
        return policy
    return replace(policy, action_range=action_range(policy.contract, episodes))


def _extremes(episodes: Sequence[Episode], channel: str) -> tuple[Array, Array]:
    low = np.min([episode.channels[channel].min(axis=0) for episode in episodes], axis=0)
    high = np.max([episode.channels[channel].max(axis=0) for episode in episodes], axis=0)
    return low.astype(np.float64), high.astype(np.float64)


def _scarcity(episodes: Sequence[Episode]) -> float:
    return max(1.0, _ENOUGH_EPISODES / len(episodes))


def _widened(low: Array, high: Array, multiple: float) -> tuple[Array, Array]:
    span = high - low
    margin = multiple * np.maximum(span, np.quantile(span, 0.75))
    return low - margin, high + margin


def _as_range(low: Array, high: Array) -> Range:
    """Robots compare in float32."""
    largest = np.finfo(np.float32).max
    bounds = np.clip([low, high], -largest, largest).astype(np.float32)
    return Range(low=bounds[0].tolist(), high=bounds[1].tolist())
