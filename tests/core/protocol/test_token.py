import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import InputError
from covey.core.protocol.token import Token
from covey.core.system import address
from covey.server import membership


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
