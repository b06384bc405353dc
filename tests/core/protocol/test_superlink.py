"""Flower's real SuperLink and Covey's SuperNode, with no gateway between them."""

import secrets
from datetime import UTC, datetime

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from flwr.app import Message, MessageType
from flwr.proto.fleet_pb2 import PushMessagesRequest
from starlette.testclient import TestClient

from covey.core.errors import RefusedError
from covey.core.protocol import tls, wire
from covey.core.protocol.flower import node as node_module
from covey.core.protocol.flower import routes
from covey.core.protocol.flower.link import SuperLink
from covey.core.protocol.flower.node import SuperNode
from covey.privacy.dp.messages import Contribution

VALUES = np.arange(2_000_000, dtype=np.float32)  # more than one of Flower's chunks
CONTENT = wire.encode(Contribution(values=VALUES))


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr(routes, "HELD_S", 0.01)
    monkeypatch.setattr(node_module, "_RETRY_S", 0)
    return SuperLink(secrets.token_hex())


def connect(link, tamper=lambda route, body, call: call(body)):
    key = tls.private_key(tls.new_secret())
    public, client = tls.public_pem(key.public_key()).decode(), TestClient(link)

    def relay(route, body):
        def call(body):
            time = datetime.now(UTC).isoformat()
            headers = routes.headers(
                public, time, key.sign(time.encode(), ECDSA(SHA256())), link._secret
            )
            response = client.post(routes.PREFIX + route, content=body, headers=headers)
            link._loop = None  # the test client has a new one for each call
            link._by_key[public].mail = type(link._by_key[public].mail)()
            if not response.is_success:
                raise RefusedError(response.text)
            return response.content

        return tamper(route, body, call)

    node = SuperNode(relay, public, None)
    return node, node.connect()


def ask(link, node_id):
    return link.push_messages([Message(CONTENT, node_id, MessageType.TRAIN)])


def negate(node):
    values = wire.decode((message := node.receive()).content, [Contribution]).values
    node.send(Message(wire.encode(Contribution(values=-values)), reply_to=message))


def replies(link, names):
    return [
        wire.decode(message.content, [Contribution]).values for message in link.pull_messages(names)
    ]


@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("lost", [1, 2, 8, 9, 10, 14])
def test_a_reply_arrives_once_whichever_request_or_response_is_lost(link, lost, arrives):
    calls = iter(range(99))

    def tamper(route, body, call):
        if next(calls) != lost:
            return call(body)
        if arrives:
            call(body)
        raise ConnectionError

    node, number = connect(link, tamper)
    names = ask(link, number)
    negate(node)
    np.testing.assert_equal(replies(link, names), [-VALUES])
    assert (replies(link, names), node.receive(), len(link._objects)) == ([], None, 0)


def test_a_node_that_dies_while_it_replies_blocks_nothing_and_is_asked_again(link):
    pushes = iter([True, False])

    def tamper(route, body, call):
        if route == routes.PUSH_OBJECT and not next(pushes, True):
            raise KeyboardInterrupt
        return call(body)

    node, number = connect(link, tamper)
    names, before = ask(link, number), link.connection(node._key)
    with pytest.raises(KeyboardInterrupt):
        negate(node)
    assert replies(link, names) == []
    assert node.connect() == number
    assert link.connection(node._key) > before
    negate(node)
    assert len(replies(link, names)) == 1


@pytest.mark.parametrize("forgery", ["as the victim", "for the victim", "as the server"])
def test_a_node_speaks_only_for_itself(link, forgery):
    (victim, victims_id), refusals = connect(link), []
    (theirs,) = ask(link, victims_id)

    def tamper(route, body, call):
        if route != routes.PUSH:
            return call(body)
        says = (request := PushMessagesRequest.FromString(body)).messages_list[0].metadata
        says.reply_to_message_id = "" if forgery == "as the server" else theirs
        if forgery != "for the victim":
            says.src_node_id, says.dst_node_id = (
                (victims_id, 1) if forgery == "as the victim" else (1, victims_id)
            )
        with pytest.raises(RefusedError) as raised:
            call(request.SerializeToString())
        refusals.append(raised.value)
        raise raised.value

    forger, number = connect(link, tamper)
    ask(link, number)
    negate(forger)
    assert (len(refusals), replies(link, [theirs])) == (1, [])
    assert victim.receive().metadata.message_id == theirs
