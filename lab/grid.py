"""A Flower Grid for virtual robots."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TypeAlias

from flwr.app import Message
from flwr.clientapp import ClientApp

from covey.core.protocol.flower import grid
from covey.core.protocol.flower.grid import SERVER_NODE, PollingGrid, context, enter_run
from covey.core.system.clock import Clock
from covey.privacy.randomness import Keystream
from covey.server.training.federated_run import ClientPool

Arrival: TypeAlias = Callable[[int, datetime], datetime | None]
"""When the answer to a message sent to this node now comes back, if ever."""

Delivery: TypeAlias = Callable[[Sequence[Message]], Iterable[Message]]
"""Delivers messages to robots, and gives their replies."""


def node_id(index: int) -> int:
    return SERVER_NODE + 1 + index


def in_process(app: ClientApp) -> Delivery:
    enter_run()
    return lambda messages: (
        app(message, context(message.metadata.dst_node_id)) for message in messages
    )


def always_connected(
    nodes: Callable[[], Mapping[str, int]],
    fleet_key: bytes,
    clock: Clock,
    central_noise: Keystream | None = None,
) -> ClientPool:
    """A pool of virtual robots. They may be slow or silent, but never lose their connection."""
    return ClientPool(
        nodes=nodes,
        present=nodes,  # a node's number serves as that of its one connection
        seen_within=lambda seconds: nodes(),
        fleet_key=fleet_key,
        clock=clock,
        central_noise=central_noise,
        silence_lasts=True,
    )


class VirtualGrid(PollingGrid):
    """A robot answers when its reply is pulled, so replies never pile up in memory."""

    def __init__(
        self,
        deliver: Delivery,
        nodes: Iterable[int],
        clock: Clock,
        arrival: Arrival = lambda node, now: now,
    ) -> None:
        super().__init__()
        self._deliver, self._nodes = deliver, list(nodes)
        self._clock, self._arrival = clock, arrival
        self._ids = map(str, itertools.count())
        self._pending: dict[str, tuple[datetime, Message]] = {}
        self._latest: dict[int, str] = {}

    def get_node_ids(self) -> list[int]:
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids, now = [], self._clock.now()
        for message in messages:
            node, name = message.metadata.dst_node_id, next(self._ids)
            grid.name(message, name)
            self._pending.pop(self._latest.get(node, ""), None)
            self._latest[node] = name
            if due := self._arrival(node, now):
                self._pending[name] = due, message
            ids.append(name)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        now, pending = self._clock.now(), self._pending
        due = [name for name in message_ids if name in pending and pending[name][0] <= now]
        return iter(self._deliver([pending.pop(name)[1] for name in due]) if due else ())

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids, now = self.push_messages(messages), self._clock.now()
        last = max((self._pending[name][0] for name in ids if name in self._pending), default=now)
        if timeout is not None:
            last = min(last, now + timedelta(seconds=timeout))
        self._clock.sleep((last - now).total_seconds())
        return list(self.pull_messages(ids))
