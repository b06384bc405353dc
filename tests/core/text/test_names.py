import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.text.names import duplicates, folded, shown


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("owner@example.org", "Owner@Example.ORG"),
        ("Ren\u00e9", "RENE\u0301"),
        ("Flat 4", " flat\u00a0 \uff14"),
        ("山田\u3000太郎", "山田 太郎"),
        ("O'Neil-Smith", "O\u2019Neil\u2013Smith"),
        ("owner", "\u200fow\u00adner\u200b"),
        ("owner", "\u043ewner"),
        ("\u0130pek", "ipek"),
    ],
)
def test_names_that_look_alike_are_the_same(first, second):
    assert folded(first) == folded(second)


def test_names_that_can_be_told_apart_stay_apart():
    cyrillic = "\u0412\u0435\u0440\u0430"
    assert not duplicates(["Rene", "René", "dog-2", "dog_2", "Flat 4", "Flat4", cyrillic, "Bepa"])


@given(st.text(st.characters(exclude_categories=["Cc", "Cs"])))
def test_a_name_as_it_is_shown_is_still_that_name(name):
    assert folded(shown(name)) == folded(name)


def test_spaces_are_shown_as_they_are_and_controls_are_not():
    assert shown("山田\u3000太郎\x1b[2J\u202e") == "山田\u3000太郎 [2J"
