"""The rules and strict mode, which need no model."""

import subprocess
import sys
import time
from timeit import timeit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.sentences import Sentence, judge, reword
from covey.core.errors import InputError
from covey.privacy.redaction import text
from covey.privacy.redaction.language import digits, rules
from covey.privacy.redaction.language.vocabulary import built_in
from covey.privacy.redaction.language.words import split
from covey.privacy.redaction.models import MissingModelError
from tests.privacy.redaction.text_samples import COMMANDS, LINES, WORST_CASES

STRICT = text.Scrubber(strict=True)


@pytest.mark.parametrize("case", [str, str.lower, str.upper, str.capitalize])
def test_everyday_commands_survive_strict_mode(case):
    commands = [case(command) for command in COMMANDS]
    assert [STRICT.scrub(command) for command in commands] == commands


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("bring the cup to Ngozi", "bring the cup to #"),
        ("bring the cup to ngozi green", "bring the cup to #"),
        ("bring the cup to Green", "bring the cup to #"),
        ("Pick Up The Cup", "Pick Up The Cup"),
        ("Dark Brown", "#"),
        ("give the cup to will", "give the cup to #"),
        ("tell mark that the robot will stop", "tell # that the robot will stop"),
        ("ask doctor long", "ask #"),
        ("follow ngozi dark brown home", "follow #"),
        ("go to ngozi on the sea", "go to #"),
        ("follow ngozi a okafor", "follow #"),
        ("call five five five oh one two three", "call #"),
        ("call double five, nine, 4, 7 now", "call # now"),
        ("go to room five five five one two", "go to #"),
        ("go to dock 55512", "go to dock #"),
        ("move 555 0123 meters", "move #"),
        ("call \u0665\u0665\u0665 or \uff15\uff15\uff15\uff10", "call #"),
        ("i am thirty four", "i am #"),
        ("send it to red.apple@garden.table now", "send it to # now"),
        ("send it to red apple at blue door dot com now", "send it to # now"),
        ("send it to red apple at garage.org now", "send it to # now"),
        ("the password is open blue door. Go on", "the #. Go on"),
        ("go to 12 long stick close", "go to #"),
        ("go to box 7394", "go to #"),
        ("stop \u24b6\u24dd\u24dd \U0001f1e6", "stop #"),
        ("stop\U000e0061\U000e006e now", "# now"),
        ("call 555\n0123\r\nnow", "call #\n#\r\nnow"),
    ],
)
def test_strict_mode_removes_details_made_of_allowed_words(line, left):
    assert STRICT.scrub(line) == left.replace("#", text.PLACEHOLDER)


@pytest.mark.parametrize(
    ("rule", "line", "found"),
    [
        (
            rules.internet_addresses,
            "to a dot b at c dot example, please",
            "a dot b at c dot example",
        ),
        (rules.internet_addresses, "it is sunny at gmail I think", "sunny at gmail"),
        (rules.internet_addresses, "see https://a.example/b?c=d now", "https a example b c d"),
        (rules.internet_addresses, "look at the door", ""),
        (rules.secrets, "PIN: blue moon. Next", "blue moon"),
        (rules.secrets, "the code for the gate is blue moon", "blue moon"),
        (rules.secrets, "password blue moon", "blue moon"),
        (rules.secrets, "I lost my password. It is sad", ""),
        (rules.introductions, "my name is summer rain and so on", "summer rain"),
        (rules.introductions, "ask mrs. hope about it", "hope"),
        (rules.capitals, "Then I saw Hope. She said STOP", "Hope"),
    ],
)
def test_a_rule_finds_its_words_and_no_others(rule, line, found):
    words = split(line)
    assert " ".join(words[index].text for index in sorted(set(rule(words)))) == found


def test_the_users_words_survive_but_not_in_an_address_or_a_long_number():
    scrubber = text.Scrubber(strict=True, vocabulary=["Flux capacitor", "Go2", "7"])
    assert STRICT.scrub("fetch the flux capacitor") == "fetch the [removed]"
    for line in "fetch the flux capacitor", "fetch Go2", "fetch 7":
        assert scrubber.scrub(line) == line
    assert scrubber.scrub("call 7 7 7 7") == "call [removed]"
    assert scrubber.scrub("call flux@capacitor.com") == "call [removed]"


def test_one_string_is_not_a_vocabulary():
    with pytest.raises(InputError, match="list of words"):
        text.Scrubber(strict=True, vocabulary="flux")


def test_the_default_mode_does_not_run_without_its_models(tmp_path):
    with pytest.raises(MissingModelError, match="covey models fetch"):
        text.Scrubber(tmp_path)


def test_strict_mode_needs_no_model_and_no_heavy_library(tmp_path):
    script = """
import pathlib, sys
from covey.privacy.redaction import speech, text
scrubber = text.Scrubber(pathlib.Path(sys.argv[1]), strict=True)
heavy = {"torch", "spacy", "presidio_analyzer", "onnxruntime", "ctranslate2", "av", "tokenizers"}
print(scrubber.scrub("follow Ngozi"), scrubber.models, heavy & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed == "follow [removed] {} set()\n"


@given(LINES)
def test_any_text_keeps_its_lines_and_only_allowed_words(line):
    left = STRICT.scrub(line)
    assert len(left.splitlines()) == len(line.splitlines())
    known = built_in()
    for word in split(left):
        measure = digits.is_number(word) and len(word.key) < 20
        beside_one = word.key in known.units | {"and"}
        assert word.key in known.everything or measure or beside_one
    left.encode()


@given(
    st.lists(st.integers(0, 9), min_size=5, max_size=19),
    st.sampled_from(["", " ", "-", ", ", ". ", " and ", "\n"]),
    st.sampled_from(["", "dock ", "speed to "]),
    st.sampled_from(["", " meters", " cups"]),
    st.sampled_from(["written", "spoken"]),
)
def test_five_digits_or_more_never_survive(number, separator, label, unit, form):
    line = reword(label + separator.join(map(str, number)) + unit, "", form)
    assert not any(map(digits.is_number, split(STRICT.scrub(line))))


def test_a_long_line_is_scrubbed_to_its_end_or_refused():
    line = ("stop " * 20_000 + "Ngozi")[-text.MAX_CHARACTERS :]
    assert STRICT.scrub(line) == line.replace("Ngozi", text.PLACEHOLDER)
    with pytest.raises(InputError, match="100,001 characters, over the limit of 100,000"):
        STRICT.scrub(line + ".")


@pytest.mark.parametrize("piece", WORST_CASES)
def test_repetitive_text_does_not_blow_up(piece):
    """timeit holds off the garbage collector, whose pauses grow with all that has run before."""
    line = piece * (20_000 // len(piece))
    tries = (
        timeit(lambda: STRICT.scrub(line), timer=time.process_time, number=1) for _ in range(3)
    )
    assert any(seconds < 1 for seconds in tries)


def test_the_benchmark_counts_a_partly_removed_span_as_a_miss():
    pieces = (
        ("take the zither to ", ""),
        ("Ngozi", "PERSON"),
        (" or ", ""),
        ("Li the tall", "PERSON"),
    )
    outcome = judge(STRICT, Sentence(pieces), "written")
    assert (outcome.gone["names"], outcome.total["names"]) == (1, 2)
    assert (outcome.gone["harmless"], outcome.total["harmless"]) == (3, 5)
    assert outcome.misses == [("PERSON", "Li the tall", "** the tall")]
