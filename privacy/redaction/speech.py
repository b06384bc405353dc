"""Turn English speech into text, which is not yet scrubbed."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array
from covey.privacy.redaction.models import RedactionModel, locate

RATE_HZ = 16_000
MAX_AUDIO_S = 3600


def _convert(files: Mapping[str, Path], folder: Path) -> None:
    from covey.privacy.redaction.language.whisper import convert

    convert(files, folder)


WHISPER = RedactionModel(
    name="whisper-base",
    repository="openai/whisper-base",
    revision="e37978b90ca9030d5170a5c07aadb050351a65bb",
    files={
        "config.json": "a153c53883a6799b6f056b4a8d1a515c9926d03994682ba88a7616618d7da0c1",
        "generation_config.json": (
            "444b3f636d2fff89dd9ecf549e2a085b61f7ff0fa0246d4628bac6a3b8cc9ba4"
        ),
        "model.safetensors": "07cadb9f25677c8d50df603e66a98fbd842cce45047139baeb16e6219a1e807b",
        "preprocessor_config.json": (
            "9b5cd03a36fbb8a627c64d98a5b5b126ead95a77720723944487311f0110b666"
        ),
        "tokenizer.json": "27fc476bfe7f17299480be2273fc0608e4d5a99aba2ab5dec5374b4482d1a566",
    },
    prepare=_convert,
    main="model.bin",
)
MODELS = (WHISPER,)


@dataclass(frozen=True)
class SpeechSegment:
    start_s: float
    end_s: float
    text: str


class Transcriber:
    """Turns English speech into text on this machine. Give the text to a `Scrubber` next.

    Raises `InputError` unless the folder `models`, or the default one, holds the speech model.

        segments = Transcriber().transcribe(read_audio(Path("clip.opus")))
    """

    def __init__(self, models: Path | None = None, *, threads: int = 1) -> None:
        if threads < 1:
            raise InputError(f"threads must be 1 or more, not {threads}")
        whisper = locate(WHISPER.name, WHISPER.main, models)
        locate(WHISPER.name, "tokenizer.json", models)  # without it, faster-whisper downloads one
        from faster_whisper import WhisperModel

        try:
            self._model = WhisperModel(
                str(whisper.folder),
                device="cpu",
                compute_type="int8",
                cpu_threads=threads,
                local_files_only=True,
            )
        except Exception as error:  # the errors of its native parts share no base class
            raise InputError(
                f"{whisper.folder}: damaged ({error}); delete it and run `covey models fetch`"
            ) from None
        self.models = {whisper.name: whisper.sha256}

    def transcribe(self, samples: Array) -> list[SpeechSegment]:
        """What is said in mono samples [time] at 16 kHz, between -1 and 1."""
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise InputError(
                f"audio must be one channel of floats, not {samples.dtype} {list(samples.shape)}"
            )
        if (length_s := len(samples) / RATE_HZ) > MAX_AUDIO_S:
            raise InputError(f"audio is longer than {MAX_AUDIO_S:,} s; cut it into parts")
        if not np.isfinite(samples).all():
            raise InputError("audio holds NaN or infinity; is the recording damaged?")
        if not samples.any():
            return []
        segments, _ = self._model.transcribe(
            np.clip(samples, -1, 1).astype(np.float32),
            language="en",
            beam_size=1,
            temperature=0,
            vad_filter=True,  # Whisper invents words for silence
            condition_on_previous_text=False,  # or one loop of repeated words spoils the rest
        )
        return [
            SpeechSegment(min(float(part.start), length_s), min(float(part.end), length_s), text)
            for part in segments
            if (text := " ".join(part.text.split()))
        ]


def read_audio(path: Path) -> Array:
    """Read a file's first audio track as mono samples [time] at 16 kHz, for a `Transcriber`.

    Raises `InputError` if it has none, cannot be decoded, or is longer than an hour.

        samples = read_audio(Path("clip.opus"))
    """
    import av

    resampler = av.AudioResampler("fltp", rate=RATE_HZ)
    parts, count = [np.zeros(0, np.float32)], 0
    try:
        # A playlist names other files and hosts, which FFmpeg would open.
        with (
            path.open("rb") as file,
            av.open(
                file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore"
            ) as container,
        ):
            if not container.streams.audio:
                raise InputError(f"{path}: has no audio track")
            for frame in chain(container.decode(audio=0), [None]):
                for block in resampler.resample(frame):
                    # FFmpeg's own mix drops channels of a microphone array that it takes for bass.
                    parts.append(_mixed(block.to_ndarray()))
                    count += block.samples
                if count > MAX_AUDIO_S * RATE_HZ:
                    raise InputError(f"{path}: longer than {MAX_AUDIO_S:,} s; cut it into parts")
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read as audio ({cause})") from None
    return np.concatenate(parts)


def _mixed(channels: Array) -> Array:
    """The mean of [channels, time]. A microphone that is wired the other way round is inverted."""
    first = channels[0]
    opposed = channels @ first < -0.9 * np.linalg.norm(channels, axis=1) * np.linalg.norm(first)
    mixed: Array = np.where(opposed[:, None], -channels, channels).mean(axis=0)
    return mixed
