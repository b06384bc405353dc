"""A SuperNode that hands each message to the ClientApp in its own process.

`flower-supernode` cannot present a client certificate, downloads and parses each run's code, and
sleeps three seconds between polls. This one speaks the same Fleet API and never asks for code.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias, TypeVar

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.clientapp import ClientApp
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from google.protobuf.message import Message as Proto

from covey.core.errors import InputError, RefusedError
from covey.core.protocol.flower import grid, routes

Relay: TypeAlias = Callable[[str, bytes], bytes]
"""Takes a request to a route of the SuperLink, signed, and brings back the response."""

_log = logging.getLogger(__name__)
_P = TypeVar("_P", bound=Proto)
_RETRY_S = 1.0


class SuperNode:
    def __init__(self, relay: Relay, key: str, app: ClientApp) -> None:
        self._relay, self._key, self._app, self._node = relay, key, app, Node()

    def run(self) -> NoReturn:
        threading.Thread(target=self._beat, daemon=True).start()
        while True:
            try:
                self.connect()
                while True:
                    if message := self.receive():
                        node, run = self._node.node_id, message.metadata.run_id
                        self.send(self._app(message, grid.context(node, run)))
            except (RefusedError, InputError) as error:  # as when the server has restarted
                _log.info("the SuperNode connects again: %s", error)
                time.sleep(_RETRY_S)

    def connect(self) -> int:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._key.encode(), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        reply = self._call(routes.ACTIVATE, request, fleet_pb2.ActivateNodeResponse)
        self._node = Node(node_id=reply.node_id)
        return reply.node_id

    def receive(self) -> Message | None:
        request = fleet_pb2.PullMessagesRequest(node=self._node)
        mail = self._call(routes.PULL, request, fleet_pb2.PullMessagesResponse)
        if not mail.messages_list:
            return None
        tree, run = mail.message_object_trees[0], mail.messages_list[0].metadata.run_id
        names = {node.object_id for node in iterate_object_tree(tree)}
        if len(names) > routes.MAX_OBJECTS:
            raise InputError(f"a message has more than {routes.MAX_OBJECTS} objects")
        contents = {}
        for name in names:
            pull = message_pb2.PullObjectRequest(node=self._node, run_id=run, object_id=name)
            pulled = self._call(routes.PULL_OBJECT, pull, message_pb2.PullObjectResponse)
            if not pulled.object_available:  # a newer message has replaced it
                return None
            contents[name] = pulled.object_content
        message: Any = inflate_object_from_contents(tree.object_id, contents)
        grid.name(message, tree.object_id)
        return message if isinstance(message, Message) else None

    def send(self, reply: Message) -> None:
        """The very same bytes are sent again after a cut. A reply that comes late is dropped."""
        with no_object_id_recompute():
            grid.name(reply, reply.object_id)
            objects, run = get_all_nested_objects(reply), reply.metadata.run_id
            request = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
        with suppress(RefusedError):
            for _ in range(3):  # the SuperLink refuses an object whose first copy came after all
                wanted = self._call(routes.PUSH, request, fleet_pb2.PushMessagesResponse)
                pushes = (
                    message_pb2.PushObjectRequest(
                        node=self._node,
                        run_id=run,
                        session_id=wanted.session_id,
                        object_id=name,
                        object_content=objects[name].deflate(),
                    )
                    for name in wanted.objects_to_push
                )
                kind = message_pb2.PushObjectResponse
                if all(self._call(routes.PUSH_OBJECT, push, kind).stored for push in pushes):
                    return

    def _beat(self) -> None:
        timer = threading.Event()  # unlike time.sleep, it works under a faked clock
        while not timer.wait(HEARTBEAT_MIN_INTERVAL / 2):
            request = heartbeat_pb2.SendNodeHeartbeatRequest(
                node=self._node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
            )
            with suppress(RefusedError, InputError, ConnectionError):
                self._relay(routes.HEARTBEAT, request.SerializeToString())

    def _call(self, route: str, request: Proto, kind: type[_P]) -> _P:
        while True:
            try:
                return kind.FromString(self._relay(route, request.SerializeToString()))
            except ConnectionError:
                time.sleep(_RETRY_S)
