import subprocess
import sys
import textwrap

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import InputError
from covey.core.protocol import rpc
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import ErasureOrder, Orders, Period
from covey.core.protocol.rpc import gateway_pb2
from covey.core.protocol.token import Token
from covey.core.system import address
from covey.server import membership
from tests.support import MORNING


@pytest.fixture
def token(embedded):
    return membership.invite(embedded.fleet, "robot", subjects=["owner"], hardware="toy")


def test_a_token_survives_being_wrapped_and_quoted(token):
    assert Token.read(f' "{textwrap.fill(token.text(), 72)}"\r\n') == token


def test_a_token_that_is_cut_or_altered_is_refused(token):
    text = token.text()

    @given(st.integers(0, len(text) - 2), st.sampled_from(["", "A", "é", "\0"]), st.booleans())
    def check(at, letter, cut):
        if (changed := text[:at] + letter + text[at + 1 :] * (not cut)) != text:
            with pytest.raises(InputError, match="token"):
                Token.read(changed)

    check()


@pytest.mark.parametrize(
    ("text", "parts"), [("a.example:1", ("a.example", 1)), ("[::1]:8470", ("::1", 8470))]
)
def test_addresses(text, parts):
    assert address.split(text) == parts


@pytest.mark.parametrize(
    "text", ["", "host", "host:0", "host:65536", "https://host:1", "unix:/x:1", "a:1\n"]
)
def test_what_is_not_an_address(text):
    with pytest.raises(ValueError, match="HOST:PORT"):
        address.split(text)


TIMES = st.none() | st.just(MORNING)


@given(st.sets(st.sampled_from(Purpose)), TIMES, TIMES, st.none() | st.integers(0, 2**32 - 1))
def test_orders_cross_the_wire_whole(consent, since, until, release):
    erasures = (ErasureOrder(id="a", periods=[Period(since=since, until=until)]),)
    orders = Orders(
        time=MORNING,
        check_in_s=1,
        hardware="é",
        consent=consent,
        erasures=erasures,
        release=release,
    )
    assert rpc.to_value(rpc.to_message(orders, gateway_pb2.Orders), Orders) == orders


def test_the_compiled_protocol_is_that_of_the_proto_file(request, tmp_path):
    command = (
        "-I.typing",
        f"--descriptor_set_out={tmp_path}/set",
        "covey/core/protocol/rpc/gateway.proto",
    )
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *command],
        check=True,
        cwd=request.config.rootpath,
    )
    (described,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in described.message_type:
        for field in message.field:
            field.ClearField("json_name")
    assert described.SerializeToString() == gateway_pb2.DESCRIPTOR.serialized_pb
