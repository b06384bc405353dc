"""Ask many robots one thing, and take the answers as they come.

Protocols are generators that yield exchanges, so they hold no I/O and several can run at once.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from covey.core.errors import InputError, RefusedError
from covey.core.protocol import wire
from covey.core.system.clock import Clock
from covey.core.values import WireMessage
from covey.privacy.dp.messages import Declined

T = TypeVar("T")
_PULLED_BYTES = 2**25  # at once, so that memory does not grow with the fleet
_SILENT = "silent"
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.05, 10.0


@dataclass
class Broadcast:
    """It ends when all have answered, a while after `quorum` have or no longer can, or on time."""

    requests: Mapping[str, WireMessage]
    reply: type[WireMessage]
    quorum: int
    accept: Callable[[str, Any], None] = lambda robot, reply: None  # raises to reject a reply
    awaits_absent: bool = False  # or ends at the quorum, if all the others are away
    has_enough: Callable[[Collection[str]], bool] = lambda silent: True  # besides the quorum
    accepted: list[str] = field(default_factory=list)  # in the order of arrival
    faults: dict[str, str] = field(default_factory=dict)

    @property
    def declined(self) -> set[str]:
        """Those that answered, but not with what was asked."""
        return {robot for robot, fault in self.faults.items() if fault != _SILENT}

    def require(self, robots: int) -> None:
        if len(self.accepted) < robots:
            causes = ", ".join(sorted(set(self.faults.values())))
            raise RefusedError(
                f"{len(self.accepted)} of {len(self.requests)} robots answered, "
                f"and it takes {robots}" + (f" (the others: {causes})" if causes else "")
            )


class Pause:
    """Lets other protocols run, and time pass."""


Steps: TypeAlias = Generator[Broadcast | Pause, None, T]


def ask_with_retries(exchange: Broadcast) -> Steps[None]:
    """Ask the silent robots twice more, where missing one message would cost them the run."""
    yield exchange
    for _ in range(2):
        if silent := [robot for robot, fault in exchange.faults.items() if fault == _SILENT]:
            requests = {robot: exchange.requests[robot] for robot in silent}
            for robot in silent:
                del exchange.faults[robot]
            # It adds to the same results, and waits only for those that are connected.
            yield replace(exchange, requests=requests, awaits_absent=False)


@dataclass(frozen=True, kw_only=True)
class MessageDispatcher:
    grid: Grid
    nodes: Callable[[], Mapping[str, int]]  # of the robots that may train now
    clock: Clock
    patience_s: float
    deadline_s: float
    present: Callable[[], Collection[str]]  # the robots that are connected and ready now

    def run(self, protocols: Iterable[Steps[None]]) -> None:
        calls: dict[Steps[None], _Call | None] = dict.fromkeys(protocols)
        wait_s = _FIRST_WAIT_S
        while calls:
            ended = False
            ready = [protocol for protocol, call in calls.items() if not call or call.poll()]
            for protocol in ready:
                del calls[protocol]
                following = next(protocol, None)
                if isinstance(following, Pause):
                    calls[protocol] = None
                    continue
                if following:
                    calls[protocol] = _Call(self, following)
                ended = True
            if ended:
                wait_s = _FIRST_WAIT_S
            else:
                self.clock.sleep(wait_s)
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)


class _Call:
    def __init__(self, dispatcher: MessageDispatcher, exchange: Broadcast) -> None:
        self._dispatcher, self._exchange = dispatcher, exchange
        self._quorum_possible_s = dispatcher.clock.now().timestamp()
        self._ends = self._quorum_possible_s + dispatcher.deadline_s
        nodes = dispatcher.nodes()
        contents: dict[int, RecordDict] = {}
        messages = {}
        for robot, request in exchange.requests.items():
            if robot not in nodes:
                exchange.faults[robot] = "no consent"
                continue
            if id(request) not in contents:
                contents[id(request)] = wire.encode(request)
            content = contents[id(request)]
            messages[robot] = Message(
                content, nodes[robot], MessageType.TRAIN, ttl=dispatcher.deadline_s
            )
        ids = dispatcher.grid.push_messages(messages.values()) if messages else ()
        # A reply is about as large as its request.
        self._batch = max(_PULLED_BYTES // max(map(wire.size, contents.values()), default=1), 1)
        self._waiting = dict(zip(ids, messages, strict=True))

    def poll(self) -> bool:
        """Take what has arrived, and say whether the exchange has ended."""
        dispatcher, exchange, ids = self._dispatcher, self._exchange, list(self._waiting)
        for start in range(0, len(ids), self._batch):
            for reply in dispatcher.grid.pull_messages(ids[start : start + self._batch]):
                # A second reply to one message, or one to an earlier message, finds no robot.
                if robot := self._waiting.pop(reply.metadata.reply_to_message_id, None):
                    self._take(robot, reply)
        now = dispatcher.clock.now().timestamp()
        present = None if exchange.awaits_absent else dispatcher.present()
        reachable = sum(present is None or node in present for node in self._waiting.values())
        silent = self._waiting.values()
        if len(exchange.accepted) >= exchange.quorum and exchange.has_enough(silent):
            self._ends = min(self._ends, now + dispatcher.patience_s if reachable else now)
        if present is None or len(exchange.accepted) + reachable >= exchange.quorum:
            self._quorum_possible_s = now  # a cut connection may come back in time
        if self._waiting and now < min(self._ends, self._quorum_possible_s + dispatcher.patience_s):
            return False
        exchange.faults.update(dict.fromkeys(self._waiting.values(), _SILENT))
        return True

    def _take(self, robot: str, message: Message) -> None:
        exchange = self._exchange
        try:
            if message.has_error():
                raise RefusedError("failed")
            reply = wire.decode(message.content, (exchange.reply, Declined))
            if isinstance(reply, Declined):
                raise RefusedError(f"declined: {reply.reason}" if reply.reason else "declined")
            exchange.accept(robot, reply)
        except (InputError, RefusedError) as error:
            exchange.faults[robot] = str(error)
        else:
            exchange.accepted.append(robot)
