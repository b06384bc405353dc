"""When two names are the same, for subjects, robots and sites, and how a name is shown.

Two names are the same if they differ only in:

- letter case, or the width or composition of their characters (Unicode's NFKC);
- the kind or number of spaces, or the kind of dash or quotation mark;
- characters that are not shown, such as a soft hyphen or a mark of direction;
- a Greek or Cyrillic letter that stands for its Latin twin, in a word with Latin letters.

Accents and all other punctuation count, so `Rene` is not `René`, and `dog-2` is not `dog_2`.

The database indexes names by `folded`, so a change to it needs a migration.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

_FILLERS = re.compile("[\u034f\u115f\u1160\u180b-\u180d\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_MARKS = str.maketrans(
    dict.fromkeys("\u2010\u2012\u2013\u2014\u2015\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u02bc", "'")
    | dict.fromkeys("\u201c\u201d", '"')
)
_TWINS = str.maketrans(
    "аеорсухіјѕАВЕКМНОРСТУХІЈЅοΑΒΕΖΗΙΚΜΝΟΡΤΥΧ",  # noqa: RUF001
    "aeopcyxijsABEKMHOPCTYXIJSoABEZHIKMNOPTYX",
)
_JOINERS = "\u200c\u200d"  # Persian and Indic names are spelt with them


@lru_cache(maxsize=2**16)
def folded(name: str) -> str:
    """The form in which all spellings of one name are equal. It is not for showing."""
    if not name.isascii():
        name = _FILLERS.sub("", unicodedata.normalize("NFKC", name)).translate(_MARKS)
        name = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
        name = re.sub(r"\w+", _in_one_script, name)
        name = unicodedata.normalize("NFKC", name.casefold().replace("i\u0307", "i"))
    return " ".join(name.casefold().split())


def among(name: str, names: Iterable[str]) -> bool:
    """Say whether one of `names` is the same name."""
    return folded(name) in map(folded, names)


def alike(name: str, names: Iterable[str]) -> list[str]:
    """The spellings in `names` that are the same name, in order."""
    return sorted({other for other in names if folded(other) == folded(name)})


def duplicates(names: Iterable[str]) -> list[list[str]]:
    """The spellings of each name that has several."""
    spellings = defaultdict(list)
    for name in sorted(set(names)):
        spellings[folded(name)].append(name)
    return [group for group in spellings.values() if len(group) > 1]


def short_list(names: Sequence[str], most: int = 8) -> str:
    """The first few names and a count of the others, for a message."""
    first = ", ".join(names[:most])
    return f"{first} and {len(names) - most} more" if len(names) > most else first


def shown(text: str) -> str:
    """Text that cannot drive a terminal or reorder a line, in which names are still the same."""
    return text if text.isprintable() else "".join(map(_shown_letter, text))


def _shown_letter(letter: str) -> str:
    kind = unicodedata.category(letter)
    if letter.isprintable() or letter in _JOINERS or kind in ("Zs", "Co", "Cn"):
        return letter
    return "" if kind == "Cf" else " "


def _in_one_script(word: re.Match[str]) -> str:
    return word[0].translate(_TWINS) if re.search("[A-Za-z]", word[0]) else word[0]
