"""Tell ordinary English words from names, whatever their case, by a tokenizer's vocabulary."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

FILE = "words.txt"
_CLITICS = "'s", "'ll", "'d", "'re", "'ve", "n't"


def prepare(files: Mapping[str, Path], folder: Path) -> None:
    """Keep whole words that are not far more frequent with a capital than in lower case."""
    tokens = json.loads(files["vocab.json"].read_bytes())
    # Byte-pair tokens are numbered by falling frequency, and this letter stands for a space.
    ranks = {token[1:]: rank for token, rank in tokens.items() if token[0] == "\u0120"}
    words = [
        word
        for word, rank in ranks.items()
        if word.isascii() and word.isalpha() and word.islower() and len(word) > 2
        if rank < 1.5 * ranks.get(word.capitalize(), len(tokens))
    ]
    (folder / FILE).write_text("\n".join(sorted(words)) + "\n", "ascii")


def is_among(key: str, words: Collection[str]) -> bool:
    """Also with a regular ending."""
    stems = [key, *(key.removesuffix(clitic) for clitic in _CLITICS)]
    for ending in "s", "ed", "ing", "ly":
        if len(stem := key.removesuffix(ending)) > 4 and stem != key:
            stems += stem, stem + "e"
    return any(stem in words for stem in stems)
