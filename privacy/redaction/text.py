"""Take personal details out of a line of English text."""

from collections.abc import Collection
from pathlib import Path

from covey.privacy.redaction.models import Model

MODELS: tuple[Model, ...] = ()


class Scrubber:
    layers: tuple[str, ...]
    models: dict[str, str]

    def __init__(
        self, models: Path | None = None, *, strict: bool = False, vocabulary: Collection[str] = ()
    ) -> None:
        raise NotImplementedError

    def scrub(self, line: str) -> str:
        raise NotImplementedError
