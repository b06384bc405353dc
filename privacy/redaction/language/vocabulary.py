"""The words of everyday robot work, fixed before anything is heard."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """See `vocabulary.txt` for what each class means."""

    small: frozenset[str]
    plain_verbs: frozenset[str]
    verbs: frozenset[str]
    things: frozenset[str]
    labels: frozenset[str]
    units: frozenset[str]
    doubtful: frozenset[str]
    everything: frozenset[str]


@cache
def built_in() -> Vocabulary:
    listed: dict[str, set[str]] = {}
    text = files("covey.privacy.redaction").joinpath("vocabulary.txt").read_text("utf-8")
    for line in text.splitlines():
        if line.startswith("["):
            section = listed[line.strip("[]")] = set()
        elif line and not line.startswith("#"):
            section.update(line.split())
    verbs = {form for verb in listed["verbs"] for form in _conjugated(verb)}
    verbs |= {form for verb in ("back", "dock", "step", "tilt") for form in _conjugated(verb)}
    nouns = listed["things"] | listed["labels"]
    things = nouns | set(map(_with_s, nouns))
    units = {unit for unit in listed["units"] if len(unit) > 1}
    others = listed["small"] | listed["qualities"] | listed["doubtful"]
    return Vocabulary(
        small=frozenset(listed["small"]),
        plain_verbs=frozenset(listed["verbs"]),
        verbs=frozenset(verbs),
        things=frozenset(things),
        labels=frozenset(listed["labels"]),
        units=frozenset(listed["units"]),
        doubtful=frozenset(listed["doubtful"]),
        everything=frozenset(verbs | things | units | others),
    )


def _with_s(word: str) -> str:
    if word.endswith("y") and word[-2] not in "aeou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")


def _conjugated(verb: str) -> set[str]:
    """Also makes forms that nobody says, such as "openned". They do no harm."""
    stems = {verb.removesuffix("e"), verb + verb[-1]}
    forms = {stem + ending for stem in stems for ending in ("ed", "ing")}
    if verb.endswith("y"):
        forms.add(verb[:-1] + "ied")
    return forms | {verb, _with_s(verb)}
