"""Take personal details out of a line of English text. What any one layer finds is removed."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from covey.core.errors import InputError
from covey.privacy.redaction.language import common_words, digits, rules
from covey.privacy.redaction.language.vocabulary import built_in
from covey.privacy.redaction.language.words import Word, split
from covey.privacy.redaction.models import RedactionModel, locate

PLACEHOLDER = "[removed]"
MAX_CHARACTERS = 100_000

_LINE_BREAK = re.compile(r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def _convert(files: Mapping[str, Path], folder: Path) -> None:
    from covey.privacy.redaction.language.bert import convert

    convert(files, folder)


NAMES = RedactionModel(
    name="bert-base-ner-uncased",
    repository="dslim/bert-base-NER-uncased",  # the cased model misses most names in lower case
    revision="301540b48433e31000058882c971ddd7bc726547",
    files={
        "config.json": "7da49adfc23ce601b4abbf9051ce0dd119de10953c5889146595ad4398d1187a",
        "model.safetensors": "cb4581a5ae49cdb280c0cc111dd4f5ecb282526a3fe20fa2572827fc223a6e93",
        "vocab.txt": "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
    },
    prepare=_convert,
    main="model.onnx",
)
COMMON_WORDS = RedactionModel(
    name="common-words",
    repository="openai-community/gpt2",
    revision="607a30d783dfa663caf39e06633721c8d4cfcd7e",
    files={"vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"},
    prepare=common_words.prepare,
    main=common_words.FILE,
)
MODELS = NAMES, COMMON_WORDS


class Scrubber:
    """Removes names, addresses, numbers and other personal details from English text.

    `strict` keeps only the built-in words and `vocabulary`, and needs no model. Otherwise it raises
    `InputError` unless the folder `models`, or the default one, holds them. A word of `vocabulary`
    is never taken for a name, but is still removed as part of an address or a secret.

        Scrubber(strict=True, vocabulary=["gizmo"]).scrub("take the gizmo to Ngozi")
    """

    def __init__(
        self, models: Path | None = None, *, strict: bool = False, vocabulary: Collection[str] = ()
    ) -> None:
        if isinstance(vocabulary, str):
            raise InputError("the vocabulary must be a list of words, not one string")
        self._user_words = {word.key for entry in vocabulary for word in split(entry)}
        self._known = built_in().everything
        self._analyzer = None
        self.layers: tuple[str, ...] = ("vocabulary", "rules")
        self.models: dict[str, str] = {}
        if not strict:
            names, common = (locate(model.name, model.main, models) for model in MODELS)
            from covey.privacy.redaction.language.names import Analyzer

            self._analyzer = Analyzer(names.folder)
            listed = (common.folder / COMMON_WORDS.main).read_text("ascii", "replace")
            self._known |= set(listed.split())
            self.layers = "presidio", "names", "rare-words", "rules"
            self.models = {model.name: model.sha256 for model in (names, common)}

    def scrub(self, line: str) -> str:
        """Replace each personal detail with "[removed]". Line breaks stay where they are."""
        parts: list[str] = []
        last = 0
        for start, end in self.spans(line):
            parts += line[last:start], PLACEHOLDER
            last = end
        return "".join([*parts, line[last:]])

    def spans(self, line: str) -> list[tuple[int, int]]:
        """The start and end of each stretch that `scrub` replaces, in order."""
        if len(line) > MAX_CHARACTERS:
            raise InputError(
                f"a line has {len(line):,} characters, over the limit of {MAX_CHARACTERS:,}; "
                "break it into shorter lines"
            )
        words = split(line)
        removed = self._removed(line, words) if words else set()
        spans: list[tuple[int, int]] = []
        for index in sorted(removed):
            word = words[index]
            if index - 1 in removed and not _LINE_BREAK.search(word.gap):
                spans[-1] = spans[-1][0], word.end
            else:
                spans.append((word.start, word.end))
        return spans

    def _removed(self, line: str, words: Sequence[Word]) -> set[int]:
        measures: set[int] = set()
        removed: set[int] = set()
        for run, harmless in digits.numbers(words):
            if harmless:
                measures.update(run)
            elif len(run) > 1 or words[run.start].key not in self._user_words:
                removed.update(run)
        user_words = {index for index, word in enumerate(words) if word.key in self._user_words}
        trusted = measures | user_words
        removed |= set(self._suspects(line, words)) - trusted
        removed.update(rules.internet_addresses(words), rules.secrets(words))
        removed |= set(rules.street_addresses(words, removed)) - user_words
        if self._analyzer:
            return removed | (set(rules.bridges(words, removed)) - trusted)
        removed |= set(rules.neighbours(words, removed)) - trusted
        return removed | (set(rules.islands(removed)) - trusted)

    def _suspects(self, line: str, words: Sequence[Word]) -> Iterator[int]:
        yield from rules.capitals(words)
        yield from rules.introductions(words)
        yield from rules.doubtful_names(words)
        if not self._analyzer:
            yield from (i for i, word in enumerate(words) if word.key not in self._known)
            return
        for index, word in enumerate(words):
            if not common_words.is_among(word.key, self._known):
                yield index
        starts, ends = [word.start for word in words], [word.end for word in words]
        for start, end in self._analyzer.find(line):
            yield from range(bisect_right(ends, start), bisect_left(starts, end))
