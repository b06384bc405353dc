"""Flower's SuperLink, in the process that runs the ServerApp, and the Grid over it.

Its state is in memory: a run goes on from Covey's checkpoint, and robots connect again. A guard in
front of it lets through only the fleet's routes, and mends what Flower 1.42 leaves open or slow:

- A node could send a message to another node, or reply in another's name.
- A node that was killed could not connect again for a minute.
- A message that was lost on its way to a node was never sent again.
- A node had to poll.
"""

import asyncio
import hmac
import itertools
import threading
import time
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.superlink.main import create_app
from google.protobuf.message import DecodeError
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from covey.core.errors import RefusedError
from covey.core.protocol.flower import grid, routes
from covey.core.protocol.flower.grid import SERVER_NODE, PollingGrid

_CLOCKS_S = 3600.0  # added to a message's life, so that a robot's clock cannot end it


@dataclass
class _Node:
    id: int
    connection: int = 0
    request: Message | None = None  # without its content
    mail: asyncio.Event = field(default_factory=asyncio.Event)


class SuperLink(PollingGrid):
    """An ASGI app for the gateway to call, and a Grid for any number of threads."""

    def __init__(self, secret: str) -> None:
        self._secret, self._app = secret, create_app()
        self._state: Any = self._app.state.linkstate_factory.state()
        self._objects = self._state.object_store
        kind = TaskType.SERVER_APP
        run = self._state.create_run("", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, kind)
        self._task = self._state.get_run_info(run_ids=[run])[0].primary_task_id
        self._state.claim_task(self._task)
        self._state.activate_task(self._task)
        super().__init__(run)
        self._by_key: dict[str, _Node] = {}
        self._by_id: dict[int, _Node] = {}
        self._by_message: dict[str, _Node] = {}
        self._connections = itertools.count(1)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.RLock()
        self._news, self.news = threading.Condition(), 0

    def keep_alive(self) -> bool:
        """Flower ends the run after a minute without this, and that cannot be undone."""
        return bool(self._state.acknowledge_task_heartbeat(self._task))

    def node_id(self, key: str) -> int:
        return self._node(key).id

    def connection(self, key: str) -> int | None:
        """It changes whenever the node connects anew. None while it is offline."""
        node = self._node(key)
        online = self._state.nodes[node.id].online_until > time.time()
        return node.connection if online else None

    def hang_up(self, key: str) -> None:
        """The node is offline until it shows again that it is alive."""
        self._state.deactivate_node(self._node(key).id)

    def wait(self, seen: int, seconds: float) -> int:
        """Until `news` is past `seen`: a node has connected or sent something."""
        with self._news:
            self._news.wait_for(lambda: self.news != seen, seconds)
            return self.news

    def forget(self, nodes: Iterable[int]) -> None:
        with self._lock:
            for node in nodes:
                self._drop_request(self._by_id[node])

    def get_node_ids(self) -> list[int]:
        return list(self._state.get_nodes(self.run.run_id))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        names = []
        with self._lock, no_object_id_recompute():
            for message in messages:
                self._drop_request(node := self._by_id[message.metadata.dst_node_id])
                message.metadata.ttl += _CLOCKS_S
                grid.name(message, name := message.object_id)
                objects = get_all_nested_objects(message)
                for missing in self._objects.preregister(self.run.run_id, get_object_tree(message)):
                    self._objects.put(missing, objects[missing].deflate())
                node.request, self._by_message[name] = remove_content_from_message(message), node
                self._state.store_message_ins(node.request)
                if self._loop:
                    self._loop.call_soon_threadsafe(node.mail.set)
                names.append(name)
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Only replies that are whole, so a robot that dies while it sends holds up no other."""
        for name in message_ids:
            with self._lock:
                node = self._by_message.get(name)
                if not (node and (request := node.request) and (whole := self._whole_reply(node))):
                    continue
                self._drop_request(node)
            try:
                reply: Any = inflate_object_from_contents(*whole)
                reply = Message(reply.content, reply_to=request)
            except Exception:  # an error, or anything at all that a robot made up
                reply = Message(Error(0), reply_to=request)
            yield reply

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        names, replies, seen = self.push_messages(messages), list[Message](), self.news
        ends = time.monotonic() + (float("inf") if timeout is None else timeout)
        while len(replies) < len(names) and time.monotonic() < ends:
            seen = self.wait(seen, 0.1)
            replies += self.pull_messages(names)
        return replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop, request = asyncio.get_running_loop(), Request(scope, receive)
        route = scope["path"].removeprefix(routes.PREFIX)
        try:
            secret = request.headers.get(routes.SECRET_HEADER, "").encode()
            if not hmac.compare_digest(secret, self._secret.encode()):
                raise RefusedError("only the gateway may call the SuperLink")
            if route == "/health":
                return await PlainTextResponse("ok")(scope, receive, send)
            if route not in routes.ROUTES:
                raise RefusedError("that is not one of the fleet's routes")
            key, body = b64decode(request.headers[routes.KEY_HEADER]).decode(), await request.body()
            await self._guard(route, self._node(key), body)
        except RefusedError as error:
            return await PlainTextResponse(str(error), 403)(scope, receive, send)
        parts = [{"type": "http.request", "body": body}]

        async def again() -> Any:
            return parts.pop() if parts else await receive()

        await self._app(scope, again, send)
        if route in (routes.ACTIVATE, routes.PUSH_OBJECT):
            with self._news:
                self.news += 1
                self._news.notify_all()
        return None

    async def _guard(self, route: str, node: _Node, body: bytes) -> None:
        if route == routes.ACTIVATE:
            self._state.deactivate_node(node.id)
            node.connection = next(self._connections)
        elif route == routes.PUSH:
            self._check_reply(node, body)
        elif route == routes.PULL:
            node.mail.clear()
            if not self._offer_again(node):
                with suppress(TimeoutError):
                    await asyncio.wait_for(node.mail.wait(), routes.HELD_S)

    def _check_reply(self, node: _Node, body: bytes) -> None:
        try:
            request = PushMessagesRequest.FromString(body)
            (message,), (tree,) = request.messages_list, request.message_object_trees
        except (DecodeError, ValueError):
            raise RefusedError("a push holds one reply") from None
        metadata = message.metadata
        if (metadata.src_node_id, metadata.dst_node_id) != (node.id, SERVER_NODE):
            raise RefusedError("a robot speaks only for itself, and only to the server")
        if self._by_message.get(metadata.reply_to_message_id) is not node:
            raise RefusedError("no such message waits for this robot's reply")
        objects = list(iterate_object_tree(tree))
        if tree.object_id != metadata.message_id or len(objects) > routes.MAX_OBJECTS:
            raise RefusedError(f"a reply is one tree of {routes.MAX_OBJECTS} objects at most")

    def _offer_again(self, node: _Node) -> bool:
        """A node that pulls is working on nothing, so what it has not answered never reached it."""
        with self._lock:
            if node.request is None or self._whole_reply(node):
                return False
            self._drop_reply(node.request.metadata.message_id)
            node.request.metadata.delivered_at = ""
            return True

    def _whole_reply(self, node: _Node) -> tuple[str, dict[str, bytes]] | None:
        with self._state.lock:
            replies = self._state.message_ins_id_to_message_res_id
            name = node.request and replies.get(node.request.metadata.message_id)
            if not name or name not in self._objects:
                return None
            tree = iterate_object_tree(self._objects.get_object_tree(name))
            contents = {node.object_id: self._objects.get(node.object_id) for node in tree}
        return (name, contents) if all(contents.values()) else None

    def _drop_reply(self, request_id: str) -> None:
        with self._state.lock:
            if name := self._state.message_ins_id_to_message_res_id.pop(request_id, None):
                self._state.message_res_store.pop(name, None)
                self._objects.delete(name)

    def _drop_request(self, node: _Node) -> None:
        if node.request:
            self._drop_reply(name := node.request.metadata.message_id)
            self._state.delete_messages({name})
            self._objects.delete(name)
            node.request = None
            del self._by_message[name]

    def _node(self, key: str) -> _Node:
        """The gateway has checked the key against the roster."""
        with self._lock:
            if key not in self._by_key:
                owner = NOOP_FLWR_AID, NOOP_ACCOUNT_NAME
                node = _Node(self._state.create_node(*owner, key.encode(), HEARTBEAT_MIN_INTERVAL))
                self._state.activate_node(node.id, HEARTBEAT_MIN_INTERVAL)  # or it takes no mail
                self._state.deactivate_node(node.id)
                self._by_key[key] = self._by_id[node.id] = node
            return self._by_key[key]
