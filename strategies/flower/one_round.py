"""One round of a Flower strategy, with the calls that Flower's own `Strategy.start` makes.

Covey has already chosen the robots and sent them the weights. So whatever else the strategy asks
for in `configure_train` did not happen, and is refused.
"""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, TextIO, TypeAlias
from unittest.mock import patch

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.app.message import arrayrecord
from flwr.serverapp.strategy import Bulyan, FedAvg, Strategy

from covey.core.errors import RefusedError
from covey.core.model.graph.module import GraphModule
from covey.core.model.mlp import Mlp
from covey.core.model.trainable import model_for
from covey.core.policy.spec import GraphSpec, ModelSpec
from covey.core.protocol.flower.grid import PollingGrid, ensure_run
from covey.core.values import Array
from covey.strategies.flower.replies import COUNT_KEY, Metrics, SealedReply, single_reply

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # of a model's tensors, in the weights' order

_PROXIMAL_KEY = "proximal-mu"
_UNDERSTOOD_KEYS = {"server-round", _PROXIMAL_KEY}
_PAUSE_S, _MOST_PAUSES = 0.5, 3  # between a strategy's polls of the nodes, when it waits for more
_STANDARD_OUTPUT = threading.RLock()


class FlowerRound:
    """After `run`, `proximal` is the weight of the proximal term that the strategy asked for."""

    def __init__(
        self, strategy: Strategy, number: int, shapes: Shapes, nodes: Sequence[int]
    ) -> None:
        self._strategy, self._number, self._shapes, self._nodes = strategy, number, shapes, nodes
        self._refusal: RefusedError | None = None
        self.proximal = 0.0

    def run(self, weights: Array, updates: Array, examples: int = 1) -> Array | None:
        """The next weights, or None if the strategy skips the round.

        `updates` is each node's change to the weights, [nodes, parameters], or only their mean,
        [parameters]. `examples` is the count that every reply claims. Raises `RefusedError` if the
        strategy fails, or needs more than that.
        """
        if len(self._nodes) < (fewest := fewest_robots(self._strategy)):
            raise RefusedError(
                f"with these options it needs {fewest} robots in a round, not {len(self._nodes)}"
            )
        try:
            with running_flower():
                self._configure(weights)
                result = self._aggregate((weights + updates).astype(weights.dtype), examples)
                self._skip_evaluation(weights if result is None else result)
        except RefusedError:
            if self._refusal is None:
                raise
        if self._refusal:  # even if the strategy caught it
            raise self._refusal
        return result

    def _configure(self, weights: Array) -> None:
        sent = list(
            self._strategy.configure_train(
                self._number, self._record(weights), ConfigRecord(), _FixedGrid(self._nodes)
            )
        )
        if sorted(message.metadata.dst_node_id for message in sent) != sorted(self._nodes):
            raise RefusedError(
                "it trains only some of the robots, but Covey chooses them; "
                "leave fraction_train at 1, and use [select] or [cohorts]"
            )
        proximal = set()
        for content in {id(message.content): message.content for message in sent}.values():
            records = list(content.array_records.values())
            if len(records) != 1 or records[0] != self._record(weights):
                raise RefusedError("it sends robots other arrays than the current weights")
            config: dict[str, Any] = {}
            for record in content.values():
                if not isinstance(record, ArrayRecord):
                    config.update(record)
            if unknown := sorted(config.keys() - _UNDERSTOOD_KEYS):
                raise RefusedError(
                    f"it sends robots the setting {unknown[0]!r}, which they do not read; "
                    "set local_steps and local_learning_rate in the run file"
                )
            proximal.add(float(config.get(_PROXIMAL_KEY, 0.0)))
        if len(proximal) > 1:
            raise RefusedError(f"it gives robots different values of {_PROXIMAL_KEY}")
        self.proximal = proximal.pop()

    def _aggregate(self, trained: Array, examples: int) -> Array | None:
        strategy, nodes = self._strategy, self._nodes
        replies: list[Message]
        if trained.ndim == 1:
            mean = partial(self._record, trained)
            replies = [SealedReply(node, nodes, mean, self._refuse) for node in nodes]
        else:
            key = getattr(strategy, "arrayrecord_key", "arrays")
            replies = [
                single_reply(node, key, self._record(weights), Metrics(self._refuse, examples))
                for node, weights in zip(nodes, trained, strict=True)
            ]
        if isinstance(strategy, FedAvg):
            if strategy.weighted_by_key != COUNT_KEY:
                raise RefusedError(
                    f"it weighs robots by {strategy.weighted_by_key!r}, which they never send; "
                    "leave out weighted_by_key, and they have equal weights"
                )
            # The strategy may read the robots' mean metrics, which must refuse as theirs do.
            with patch.object(strategy, "train_metrics_aggr_fn", lambda *_: Metrics(self._refuse)):
                arrays, _ = strategy.aggregate_train(self._number, replies)
        else:
            arrays, _ = strategy.aggregate_train(self._number, replies)
        return None if arrays is None else self._flat(arrays)

    def _skip_evaluation(self, weights: Array) -> None:
        """Flower's own evaluation only reports. A subclass's may steer it."""
        strategy, kind = self._strategy, type(self._strategy)
        if (kind.configure_evaluate, kind.aggregate_evaluate) == (
            FedAvg.configure_evaluate,
            FedAvg.aggregate_evaluate,
        ):
            return
        messages = strategy.configure_evaluate(
            self._number, self._record(weights), ConfigRecord(), _FixedGrid(self._nodes)
        )
        if list(messages):
            raise RefusedError(
                "it has an evaluation of its own, but robots never send losses; "
                "set fraction_evaluate = 0 to train without it"
            )
        strategy.aggregate_evaluate(self._number, [])

    def _record(self, weights: Array) -> ArrayRecord:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        parts = zip(self._shapes.items(), np.split(weights, ends[:-1]), strict=True)
        return ArrayRecord(
            {name: FlowerArray(flat.reshape(shape)) for (name, shape), flat in parts}
        )

    def _flat(self, record: ArrayRecord) -> Array:
        tensors = {name: array.numpy() for name, array in record.items()}
        if list(tensors) == [str(index) for index in range(len(self._shapes))]:  # from a list
            tensors = dict(zip(self._shapes, tensors.values(), strict=True))
        if {name: tensor.shape for name, tensor in tensors.items()} != dict(self._shapes):
            raise RefusedError("it gave arrays with other names or shapes than the weights have")
        return np.concatenate([tensors[name].ravel() for name in self._shapes])

    def _refuse(self, error: RefusedError) -> NoReturn:
        self._refusal = self._refusal or error
        raise error


def shapes_of(model: ModelSpec) -> Shapes:
    """The names and shapes under which a strategy sees the model's weights."""
    module = model_for(model).module
    shapes = {
        name: tuple(tensor.shape)
        for name, tensor in module.named_parameters()
        if tensor.requires_grad
    }
    names = [tensor.name for tensor in model.tensors] if isinstance(model, GraphSpec) else [*shapes]
    if isinstance(module, Mlp | GraphModule):
        by_layer: dict[int, str] = {}
        for index, layer in enumerate(module.dense_layers):
            by_layer[layer.weight] = f"weight_{index}"
            if layer.bias is not None:
                by_layer[layer.bias] = f"bias_{index}"
        if len(by_layer) == len(names):  # a perceptron, whoever made it
            names = [by_layer[position] for position in range(len(names))]
    return dict(zip(names, shapes.values(), strict=True))


def fewest_robots(strategy: Strategy) -> int:
    """Below this, Flower would wait for more nodes, or skip every round."""
    fewest = 1
    if isinstance(strategy, FedAvg):
        fewest = max(fewest, strategy.min_train_nodes, strategy.min_available_nodes)
    if isinstance(strategy, Bulyan):
        fewest = max(fewest, 4 * strategy.num_malicious_nodes + 3)
    return fewest


@contextmanager
def running_flower() -> Iterator[None]:
    """Silence Flower, which narrates each call, and turn a strategy's failure into a refusal."""
    ensure_run()
    try:
        with (
            patch.object(logging.getLogger("flwr"), "disabled", True),
            # Bulyan collects garbage after each reply, which is slow once torch is loaded.
            patch.object(arrayrecord, "gc", SimpleNamespace(collect=lambda: 0)),
        ):
            yield
    except RefusedError:
        raise
    except Exception as error:  # it runs the user's class
        raise RefusedError(f"it raised {type(error).__name__}: {error}") from error


@contextmanager
def printing_to(stream: TextIO) -> Iterator[None]:
    """Keep what a strategy prints out of a command's JSON."""
    with _STANDARD_OUTPUT, redirect_stdout(stream):
        yield


class _FixedGrid(PollingGrid):
    """Lists the robots of a round that has already happened."""

    def __init__(self, nodes: Sequence[int]) -> None:  # the base class would enter another run
        self._nodes, self._last_poll_s, self._pauses = nodes, time.monotonic(), 0

    def get_node_ids(self) -> list[int]:
        if time.monotonic() - self._last_poll_s > _PAUSE_S:
            self._pauses += 1
        self._last_poll_s = time.monotonic()
        if self._pauses >= _MOST_PAUSES:
            raise RefusedError(f"it waits for more than the {len(self._nodes)} robots of a round")
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> NoReturn:
        raise RefusedError("it sends robots messages of its own, which they do not answer")

    def pull_messages(self, message_ids: Iterable[str]) -> NoReturn:
        self.push_messages(())

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> NoReturn:
        self.push_messages(messages)
