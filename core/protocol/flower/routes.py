"""The routes of Flower's Fleet API that a robot may call, and how a call is signed.

Left out: registering a node, fetching a run or its code, and deleting a message.
"""

from base64 import b64encode

from flwr.common.constant import TIMESTAMP_HEADER
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER

PREFIX = "/v1/fleet/"
ACTIVATE, HEARTBEAT = "activate-node", "send-node-heartbeat"
PULL, PUSH = "pull-messages", "push-messages"
PULL_OBJECT, PUSH_OBJECT = "pull-object", "push-object"
ROUTES = frozenset({ACTIVATE, HEARTBEAT, PULL, PUSH, PULL_OBJECT, PUSH_OBJECT})
KEY_HEADER = FLEET_HTTP_PUBLIC_KEY_HEADER
SECRET_HEADER = "covey-secret"  # shows the SuperLink that a call came through the gateway

MAX_OBJECTS = 64  # in a message; each has 5 MiB at most
HELD_S = 20.0  # the longest that a pull waits for a message


def headers(key: str, timestamp: str, signature: bytes, secret: str) -> dict[str, str]:
    return {
        "content-type": "application/protobuf",
        KEY_HEADER: b64encode(key.encode()).decode(),
        TIMESTAMP_HEADER: timestamp,
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
        SECRET_HEADER: secret,
    }
