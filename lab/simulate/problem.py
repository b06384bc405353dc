"""What a simulation learns from, and how it is scored."""

from typing import Protocol

from covey.core.episode import Episode
from covey.core.policy import ModelSpec
from covey.core.values import Array, Value
from covey.server.training.normaliser import Blank
from covey.server.training.rounds import Start
from covey.simulation.verdicts import Success


class Errors(Value):
    """On held-out episodes: mean squared action error, or for discrete actions the share wrong."""

    federated: float
    centralised: float  # the same policy, trained without privacy on all the data in one place
    mean_action: float  # or the commonest
    hold_position: float | None  # the action is the state; none where they differ in kind


class Problem(Protocol):
    shards: list[list[Episode]]  # one for each robot
    start: Start | Blank
    test_episodes: int
    warnings: list[str]

    def export(self, model: ModelSpec, weights: Array) -> bytes:
        """One ONNX file."""

    def score(self, onnx: bytes, warnings: list[str]) -> Errors | Success:
        """Score that file, and add to the warnings."""
