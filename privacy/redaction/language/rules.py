"""Rules that need no model. Each gives the indices of words to remove."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from covey.privacy.redaction.language.vocabulary import built_in
from covey.privacy.redaction.language.words import Word

_DOMAINS = re.compile("com|org|net|edu|gov|info|biz|io|co|uk|de|fr|nl|eu|ca|au|ch|jp|cn|ru|br")
_MAIL_HOSTS = re.compile("gmail|hotmail|outlook|yahoo|icloud|protonmail")
_SPOKEN_SIGNS = re.compile("at|dot|underscore|dash|hyphen|plus|slash|colon")
_SECRETS = re.compile("password|passcode|passphrase|pin|code|username|login")
_TITLES = re.compile("mr|mrs|ms|mister|missus|dr|doctor|professor|prof|named|surname|aunt|uncle")
_INTRODUCTIONS = re.compile("(sur|nick)?name (is|was)|calls? me|my name's|known as")
_ADDRESSING = re.compile("tell|ask|give|call|bring|help|follow|find|show|with|for|from|hi|hey")
_STREETS = re.compile(
    "street|st|road|rd|avenue|ave|lane|boulevard|square|terrace|crescent|court|close|drive|way"
)
_ADDRESS_PARTS = re.compile("apt|apartment|suite|unit|box|postbox|flat|ext|extension")


def internet_addresses(words: Sequence[Word]) -> Iterator[int]:
    """E-mail and web addresses: written, spoken, or half of each."""
    done = 0
    for index in range(1, len(words)):
        if index < done or not _marks_address(words, index):
            continue
        start, stop = index - 1, index + 1
        while start > done and _linked(words, start):
            start -= 1
        while stop < len(words) and _linked(words, stop):
            stop += 1
        if any(word.key == "at" for word in words[start:stop]):
            start = _phrase_start(words, start, 2)  # "ann lee at example dot com"
        yield from range(start, stop)
        done = stop


def _marks_address(words: Sequence[Word], index: int) -> bool:
    word, before = words[index], words[index - 1].key
    if "@" in word.gap or "://" in word.gap or "www" in (before, word.key):
        return True
    if before == "dot":
        recent = [earlier.key for earlier in words[max(index - 6, 0) : index]]
        return "at" in recent[:-2] or bool(_DOMAINS.fullmatch(word.key))
    if word.gap == "." and _DOMAINS.fullmatch(word.key):
        return True
    return word.key in ("com", "org") or bool(before == "at" and _MAIL_HOSTS.fullmatch(word.key))


def _linked(words: Sequence[Word], index: int) -> bool:
    """Whether an address that holds this word or the one before holds both."""
    gap, pair = words[index].gap, words[index - 1 : index + 1]
    if "@" in gap or not any(map(str.isspace, gap)) or pair[0].key == "www":
        return True
    if any(_SPOKEN_SIGNS.fullmatch(word.key) for word in pair):
        return True
    # The host of "ann at blue lake dot com" has two words, and so has that of "www lake be".
    opener = words[index - 2].key if index > 1 else ""
    return opener == "www" or (opener == "at" and pair[1].key not in built_in().small)


def secrets(words: Sequence[Word]) -> Iterator[int]:
    """The rest of a sentence after "the password is" or "PIN:"."""
    cued = hiding = False
    for index, word in enumerate(words):
        if cued and word.gap.strip() in (":", "="):
            hiding = True
        elif word.opens_sentence and word.gap != ".":
            cued = hiding = False
        if hiding:
            yield index
        elif cued and word.key in ("is", "was"):
            hiding = True
        elif index and words[index - 1].key == "password" and word.key not in built_in().small:
            hiding = True
            yield index
        cued = cued or bool(_SECRETS.fullmatch(word.key))


def introductions(words: Sequence[Word]) -> Iterator[int]:
    """Up to three words after "my name is", and one after a title."""
    small = built_in().small
    for index, word in enumerate(words[1:], 1):
        before = [earlier.key for earlier in words[max(index - 2, 0) : index]]
        if _TITLES.fullmatch(before[-1]) and word.key not in small:
            yield index
        elif _INTRODUCTIONS.fullmatch(" ".join(before)):
            for later in range(index, min(index + 3, len(words))):
                if words[later].key in small or (later > index and not words[later].adjoins):
                    break
                yield later


def capitals(words: Sequence[Word]) -> Iterator[int]:
    """A capital in mid-sentence marks a name, but not in a shout or a command in title case."""
    known = built_in()
    if words and words[0].key in known.plain_verbs and not any(w.text.islower() for w in words):
        return
    for index, word in enumerate(words):
        familiar = word.text.isupper() and word.key in known.everything
        plain = word.opens_sentence or word.key.partition("'")[0] == "i"
        if word.text[0].isupper() and not familiar and not plain:
            yield index


def doubtful_names(words: Sequence[Word]) -> Iterator[int]:
    """Names such as "Will" and "Mark", unless the next word shows them to be verbs."""
    known = built_in()
    for index, word in enumerate(words):
        if word.key in known.doubtful:
            after = next((w.key for w in words[index + 1 : index + 2] if w.adjoins), "")
            fits = after in known.small or after in known.plain_verbs or after in known.labels
            addressed = index and _ADDRESSING.fullmatch(words[index - 1].key)
            if addressed or not fits or after in ("and", "is", "was", "has", "had"):
                yield index


def street_addresses(words: Sequence[Word], removed: Collection[int]) -> Iterator[int]:
    """Such as "Mill road", "12 oak close" and "flat 4", once names and numbers are removed."""
    known = built_in()
    for index, word in enumerate(words):
        if _STREETS.fullmatch(word.key):
            start = _phrase_start(words, index, 3)
            named = any(earlier in removed for earlier in range(start, index))
            if start < index and (named or word.key not in known.everything):
                yield from range(start, index + 1)
        elif _ADDRESS_PARTS.fullmatch(word.key) and index + 1 in removed:
            yield index
        elif [w.key for w in words[index : index + 2]] == ["corner", "of"] and index + 2 in removed:
            yield from range(max(index - 1, 0), index + 2)


def neighbours(words: Sequence[Word], removed: Collection[int]) -> Iterator[int]:
    """The nouns and adjectives on both sides of a removed word, which may be the rest of a name."""
    known, spread = built_in(), set(removed)
    for step in 1, -1:
        for index in range(len(words))[::step]:
            key = words[index].key
            plain = key in known.small or key in known.verbs
            if index - step in spread and words[max(index, index - step)].adjoins and not plain:
                spread.add(index)
                yield index


def bridges(words: Sequence[Word], removed: Collection[int]) -> Iterator[int]:
    """A lone word between two removed ones: an initial, or the "of" in a name."""
    for index, word in enumerate(words):
        if index - 1 in removed and index + 1 in removed:
            part = word.key not in built_in().small or word.key in ("of", "and")
            if len(word.key) == 1 or (part and word.adjoins and words[index + 1].adjoins):
                yield index


def islands(removed: Collection[int]) -> Iterator[int]:
    """Any one or two words between removed ones."""
    for before, after in pairwise(sorted(removed)):
        if after - before <= 3:
            yield from range(before + 1, after)


def _phrase_start(words: Sequence[Word], index: int, most: int) -> int:
    start, small = index, built_in().small
    while start > max(index - most, 0) and words[start].adjoins:
        if words[start - 1].key in small:
            break
        start -= 1
    return start
