"""Turn speech into text, which is not yet scrubbed."""

from dataclasses import dataclass
from pathlib import Path

from covey.core.values import Array
from covey.privacy.redaction.models import Model

MODELS: tuple[Model, ...] = ()


@dataclass(frozen=True)
class Segment:
    start_s: float
    end_s: float
    text: str


class Transcriber:
    models: dict[str, str]

    def __init__(self, models: Path | None = None, *, threads: int = 1) -> None:
        raise NotImplementedError

    def transcribe(self, samples: Array) -> list[Segment]:
        raise NotImplementedError


def read_audio(path: Path) -> Array:
    raise NotImplementedError
