"""Robots' updates as the replies that a Flower strategy expects.

Robots send no metrics, and under a secure sum no single update exists. A reply therefore refuses to
be read for what it does not hold, so that a strategy stops instead of giving another result.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NoReturn, TypeAlias, cast

from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Strategy

from covey.core.errors import RefusedError

COUNT_KEY = "num-examples"

Refuse: TypeAlias = Callable[[RefusedError], NoReturn]
"""Raises the error, and remembers it in case the strategy catches it."""


class NeedsSingleUpdatesError(RefusedError):
    def __init__(self) -> None:
        super().__init__(
            "it reads single robots' replies, and this run releases only their sum; "
            'use mode = "local", or another strategy'
        )


class Metrics(MetricRecord):
    """The same count of examples for every robot, so that they weigh alike, and nothing else."""

    def __init__(self, refuse: Refuse, examples: int = 1) -> None:
        super().__init__({COUNT_KEY: examples})
        self._refuse = refuse

    def __getitem__(self, key: str) -> Any:
        self._check_read(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._check_read(key)
        return super().__contains__(key)

    def _check_read(self, key: object) -> None:
        if key not in set(self):
            self._refuse(
                RefusedError(
                    f"it reads the metric {key!r}, but robots never send losses or other metrics; "
                    "use a strategy that needs only weights"
                )
            )


def single_reply(node: int, array_key: str, weights: ArrayRecord, metrics: Metrics) -> Message:
    """One robot's weights after its local steps."""
    content = RecordDict({array_key: weights, "metrics": metrics})
    return cast(Message, Message(content=content, metadata=_sent_by(node)))  # type: ignore[call-overload]


class SealedReply(Message):
    """Says who took part, and hides the rest. Only `FedAvg.aggregate_train` gets at the mean."""

    def __init__(
        self, node: int, everyone: Sequence[int], mean: Callable[[], ArrayRecord], refuse: Refuse
    ) -> None:
        super().__init__(content=RecordDict(), metadata=_sent_by(node))  # type: ignore[call-overload]
        self._everyone, self._mean, self._refuse = everyone, mean, refuse

    @property
    def content(self) -> RecordDict:
        self._refuse(NeedsSingleUpdatesError())

    @content.setter
    def content(self, value: RecordDict) -> None:
        self._refuse(NeedsSingleUpdatesError())


class _MeanOfSealed(FedAvg):
    """Stands in for `FedAvg` below a strategy's own classes."""

    def _check_and_log_replies(
        self, replies: Iterable[Message], is_train: bool, validate: bool = True
    ) -> tuple[list[Message], list[Message]]:
        replies = list(replies)
        sealed = any(isinstance(reply, SealedReply) for reply in replies)
        return super()._check_and_log_replies(replies, is_train, validate and not sealed)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        if not any(isinstance(reply, SealedReply) for reply in replies):
            return super().aggregate_train(server_round, replies)
        first = next(reply for reply in replies if isinstance(reply, SealedReply))
        valid, _ = self._check_and_log_replies(replies, is_train=True)
        senders = [reply.metadata.src_node_id for reply in valid if isinstance(reply, SealedReply)]
        if len(senders) != len(valid) or sorted(senders) != sorted(first._everyone):
            first._refuse(NeedsSingleUpdatesError())  # the mean of other replies is not known
        return first._mean(), Metrics(first._refuse)


@cache
def accepting_sealed(kind: type[Strategy]) -> type[Strategy]:
    """The same strategy, except that its call to `FedAvg.aggregate_train` takes sealed replies."""
    if kind is FedAvg:
        return _MeanOfSealed
    if not issubclass(kind, FedAvg):
        return kind
    return type(kind.__name__, (kind, _MeanOfSealed), {"__module__": kind.__module__})


def _sent_by(node: int) -> Metadata:
    return Metadata(0, "", node, 0, "", "", 0.0, 0.0, "train")
