"""Redact a file of any kind: what `covey redact FILE` does."""

from collections.abc import Collection
from pathlib import Path

from covey.core.errors import InputError
from covey.core.system.files import refuse_existing, staged
from covey.core.system.progress import Progress, silent
from covey.core.values import Value
from covey.privacy.redaction import video
from covey.privacy.redaction.vision import media


class Redacted(Value):
    layers: tuple[str, ...]  # those that ran
    missing: tuple[str, ...] = ()  # those that were left out
    models: dict[str, str]  # each with its SHA-256
    frames: int = 0
    masked_share: float | None = None  # of all pixels


def redact(
    path: Path,
    out: Path,
    *,
    models: Path | None = None,
    require: Collection[str] = (),
    without: Collection[str] = (),
    strict: bool = False,
    threads: int = 1,
    progress: Progress = silent,
) -> Redacted:
    """Mask a video or a picture, or turn speech into scrubbed text if `out` ends in .txt.

    `models` is the folder of `covey models fetch`. Every masking layer must run, except those in
    `without`; naming one in `require` too is an error. `strict` keeps only known words of a
    transcript. Returns the layers that ran. Raises `InputError` if a model is missing, `out`
    exists, or an option does not fit the kind of file.

        redact(Path("walk.mp4"), Path("masked.mp4"), without=["text"]).layers
    """
    refuse_existing(out)
    kind, suffix = media.kind(path), out.suffix.lower()
    if kind == "audio" and suffix != ".txt":
        raise InputError(f"{out}: audio leaves only as text; end the name in .txt")
    if kind != "picture" and suffix == ".txt":
        if require or without:
            raise InputError("--require and --without apply to video and pictures; leave them out")
        return _transcribe(path, out, models, strict, threads)
    if strict:
        raise InputError("--strict applies to speech and text; leave it out")
    video.check_output(path, out)  # before the models take seconds to load
    video.check_layers(*require)
    if both := sorted(set(require) & set(without)):
        raise InputError(f"{both[0]} is both required and left out; choose one")
    masker = video.Masker(models, without=without, threads=threads)
    masked = video.redact_file(path, out, masker, progress)
    return Redacted(
        layers=masker.layers,
        missing=masker.missing,
        models=masker.models,
        frames=masked.frames,
        masked_share=masked.masked_share,
    )


def _transcribe(path: Path, out: Path, models: Path | None, strict: bool, threads: int) -> Redacted:
    from covey.privacy.redaction.speech import Transcriber, read_audio
    from covey.privacy.redaction.text import Scrubber

    samples = read_audio(path)
    transcriber, scrubber = Transcriber(models, threads=threads), Scrubber(models, strict=strict)
    # All at once, because a name or a number may span two segments.
    transcript = "".join(f"{segment.text}\n" for segment in transcriber.transcribe(samples))
    with staged(out) as partial:
        partial.write_text(scrubber.scrub(transcript), "utf-8")
    return Redacted(
        layers=("speech", *scrubber.layers), models=transcriber.models | scrubber.models
    )
