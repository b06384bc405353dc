"""Find numbers, written or spoken. All go but small measures: "two metres", "dock 3".

No checksum is tested, because speech recognition miscounts repeated digits.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from covey.privacy.redaction.language.vocabulary import built_in
from covey.privacy.redaction.language.words import Word

_ONES = re.compile("zero|one|two|three|four|five|six|seven|eight|nine")
_TENS = re.compile("(twen|thir|for|fif|six|seven|eigh|nine)ty")
_OTHERS = re.compile(
    "ten|eleven|twelve|(thir|four|fif|six|seven|eigh|nine)teen|hundred|thousand|million|nought"
)
# Between two numbers, these are part of the number. Some are how digits are misheard.
_JOINERS = re.compile("oh|o|double|triple|and|point|dot|dash|slash|to|too|for|won|ate|uh|um")
_PREFIXES = re.compile("oh|o|double|triple|plus")
_LINKS = re.compile("to|of|at|is|by|number")
_MEASURE = re.compile(r"[0-9]{1,4}(?:[.,][0-9]{1,3})?(?P<unit>[a-z%°]*)")
_LABEL = re.compile(r"[a-z]?[0-9]{1,3}(?:\.[0-9]{1,3})?")


def is_number(word: Word) -> bool:
    spoken = any(pattern.fullmatch(word.key) for pattern in (_ONES, _TENS, _OTHERS))
    return spoken or any(map(str.isnumeric, word.text))


def numbers(words: Sequence[Word]) -> Iterator[tuple[range, bool]]:
    """The words of each number, and whether it is harmless."""
    for run in _runs(words):
        if harmless := _harmless(words, run):
            yield harmless, True
            continue
        start = run.start
        while start and _PREFIXES.fullmatch(words[start - 1].key):
            start -= 1
        yield range(start, run.stop), False


def _runs(words: Sequence[Word]) -> Iterator[range]:
    start, stop = None, 0
    for index, word in enumerate(words):
        if is_number(word):
            start, stop = index if start is None else start, index + 1
        elif start is not None and not _JOINERS.fullmatch(word.key):
            yield range(start, stop)
            start = None
    if start is not None:
        yield range(start, stop)


def _harmless(words: Sequence[Word], run: range) -> range | None:
    """The run with its unit or label, if it is a measure."""
    if len(run) > 5:
        return None
    known, keys = built_in(), [words[index].key for index in run]
    written = keys[0] + "".join(words[i].gap + words[i].key for i in run[1:])
    spoken, measure = _is_one_spoken_number(keys), _MEASURE.fullmatch(written)
    before = ["", "", *(word.key for word in words[max(run.start - 2, 0) : run.start])]
    after = words[run.stop].key if run.stop < len(words) and words[run.stop].adjoins else ""
    if measure and measure["unit"]:
        return run if measure["unit"] in known.units else None
    if (spoken or measure) and after in known.units:
        stop = run.stop + 1
        if stop < len(words) and (words[stop].gap, words[stop].key) == ("/", "s"):
            stop += 1
        return range(run.start, stop)
    if not spoken and not _LABEL.fullmatch(written):
        return None
    if before[-1] in known.labels:
        return range(run.start - 1, run.stop)
    if before[-2] in known.labels and _LINKS.fullmatch(before[-1]):
        return range(run.start - 1, run.stop)
    if len(run) == 1 and (spoken or len(written) == 1):
        counts = after in known.things or after in known.plain_verbs or after in ("more", "of")
        pronoun = written == "one" and before[-1] in known.everything and before[-1] != "is"
        return run if counts or pronoun else None
    return None


def _is_one_spoken_number(keys: Sequence[str]) -> bool:
    """True of "forty five" and "zero point five", but not of "four five"."""
    if not all(key.isascii() and key.isalpha() for key in keys):
        return False
    return all(
        {first, second} & {"hundred", "point"}
        or (first == "and" and "hundred" in keys)
        or (_TENS.fullmatch(first) and _ONES.fullmatch(second))
        for first, second in pairwise(keys)
    )
