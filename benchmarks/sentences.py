"""How much of the labelled personal data in presidio-research's sentences the scrubber removes.

A span is gone if none of its letters and digits is left. A harmless word lies outside every span.
The rules were developed on a quarter of the templates, chosen by hash; the rest are held out.
"""

import hashlib
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.core.errors import InputError
from covey.privacy.redaction.text import Scrubber

FORMS = "written", "lower", "spoken"
GROUPS = {
    "PERSON": "names",
    "PHONE_NUMBER": "contacts",
    "CREDIT_CARD": "contacts",
    "EMAIL_ADDRESS": "contacts",
}
_DIGITS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"


@dataclass(frozen=True)
class Sentence:
    pieces: tuple[tuple[str, str], ...]  # each text with its label, which is empty if harmless

    @property
    def held_out(self) -> bool:
        template = "".join("{}" if label else text for text, label in self.pieces)
        return hashlib.sha256(template.encode()).digest()[0] % 4 != 0


@dataclass(frozen=True)
class Outcome:
    total: Counter[str]
    gone: Counter[str]
    misses: list[tuple[str, str, str]]  # the label, the span, and what is left of it


def load(data: Path) -> list[Sentence]:
    path = data / "pii" / "presidio_research_even_templates.json"
    if not path.is_file():
        raise InputError(f"{path}: missing; set COVEY_TEST_DATA")
    sentences = []
    for record in json.loads(path.read_bytes()):
        text, pieces, last = record["full_text"], [], 0
        for span in sorted(record["spans"], key=lambda span: span["start_position"]):
            start, end = span["start_position"], span["end_position"]
            pieces += [(text[last:start], ""), (text[start:end], span["entity_type"])]
            last = end
        sentences.append(Sentence((*pieces, (text[last:], ""))))
    return sentences


def reword(text: str, label: str, form: str) -> str:
    """`lower` has no capitals or punctuation. `spoken` also says digits, "at" and "dot"."""
    if form == "written":
        return text
    if form == "spoken":
        if label in ("EMAIL_ADDRESS", "DOMAIN_NAME", "IP_ADDRESS"):
            text = text.replace("@", " at ").replace(".", " dot ")
        text = re.sub("[0-9]", lambda digit: f" {_DIGITS[int(digit[0])]} ", text)
    return re.sub(r"[^\w']+", " ", text.lower())


def judge(scrubber: Scrubber, sentence: Sentence, form: str) -> Outcome:
    pieces = [(reword(text, label, form), label) for text, label in sentence.pieces]
    left = list(line := "".join(text for text, _ in pieces))
    for start, end in scrubber.spans(line):
        left[start:end] = "*" * (end - start)
    outcome, offset = Outcome(Counter(), Counter(), []), 0
    for text, label in pieces:
        rest = "".join(left[offset : offset + len(text)])
        offset += len(text)
        if label:
            keys = [label, "all", *([GROUPS[label]] if label in GROUPS else [])]
            outcome.total.update(keys)
            if any(map(str.isalnum, rest)):
                outcome.misses.append((label, text, rest))
            else:
                outcome.gone.update(keys)
        else:
            for word in re.finditer(r"\w[\w']*", text):
                outcome.total["harmless"] += 1
                outcome.gone["harmless"] += rest[word.start() : word.end()] != word[0]
    return outcome


def tally(outcomes: Iterable[Outcome]) -> dict[str, tuple[int, int]]:
    """For each label and group, how many are gone and how many there are."""
    gone: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for outcome in outcomes:
        gone.update(outcome.gone)
        total.update(outcome.total)
    return {key: (gone[key], total[key]) for key in sorted(total)}


def compare(*, quick: bool) -> dict[str, Any]:
    default = Path(__file__).parents[2] / "shared" / "data"
    sentences = load(Path(os.environ.get("COVEY_TEST_DATA", default)))[:: 40 if quick else 1]
    held = [sentence.held_out for sentence in sentences]
    cases = []
    for mode in "default", "strict":
        scrubber = Scrubber(strict=mode == "strict")
        for form in FORMS:
            began_s = time.process_time()
            outcomes = [judge(scrubber, sentence, form) for sentence in sentences]
            cases.append(
                {
                    "mode": mode,
                    "form": form,
                    "cpu_ms_a_sentence": 1000 * (time.process_time() - began_s) / len(sentences),
                    "held_out": tally(o for o, out in zip(outcomes, held, strict=True) if out),
                    "whole_file": tally(outcomes),
                    "misses": [miss for outcome in outcomes for miss in outcome.misses],
                }
            )
    print(_table(cases), file=sys.stderr)  # standard output is for the JSON
    return {"sentences": len(sentences), "held_out": sum(held), "cases": cases}


def _table(cases: Sequence[dict[str, Any]]) -> str:
    rows = [
        "| Sentences | Mode | Form | Names | Phone, card, e-mail | All spans | Harmless lost |",
        "|---" * 7 + "|",
    ]
    for part in "held_out", "whole_file":
        for case in cases:
            counts = (case[part].get(k, (0, 0)) for k in ("names", "contacts", "all", "harmless"))
            cells = [f"{gone / max(total, 1):.1%} ({gone}/{total})" for gone, total in counts]
            names = part.replace("_", " "), case["mode"], case["form"]
            rows.append(f"| {' | '.join([*names, *cells])} |")
    return "\n".join(rows)
