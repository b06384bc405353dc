"""Cut a line into words, so that no rule needs a pattern that can backtrack."""

import re
import unicodedata
from dataclasses import dataclass

# Whatever is not listed here belongs to a word: emoji and invisible characters can spell, too.
_BETWEEN = r"\s!-$&-/:-@\[-`{-~\u2010-\u2015\u2018\u2019\u201c\u201d\u2026"
_WORD = re.compile(rf"[^{_BETWEEN}]++(?:['\u2019][^{_BETWEEN}]++)*+")
_SENTENCE_END = re.compile(r"[.!?:\n\u2026]")


@dataclass(frozen=True, slots=True)
class Word:
    start: int
    end: int
    text: str
    key: str  # by which it is looked up
    gap: str  # what stands between the word before and this one

    @property
    def opens_sentence(self) -> bool:
        return self.start == len(self.gap) or bool(_SENTENCE_END.search(self.gap))

    @property
    def adjoins(self) -> bool:
        """Whether it may form one name with the word before."""
        return self.gap.strip(" \t") in ("", "-", "_", "&") and self.start > len(self.gap)


def split(line: str) -> list[Word]:
    words, last = [], 0
    for match in _WORD.finditer(line):
        key = unicodedata.normalize("NFKC", match[0]).casefold().replace("\u2019", "'")
        words.append(Word(match.start(), match.end(), match[0], key, line[last : match.start()]))
        last = match.end()
    return words
