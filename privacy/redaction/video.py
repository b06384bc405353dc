"""The `masked` level: cover people, vehicles, screens, faces and text with solid grey."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from operator import length_hint
from pathlib import Path

import cv2

from covey.core.errors import InputError
from covey.core.system.files import refuse_existing
from covey.core.system.progress import Progress, silent
from covey.privacy.redaction.models import MissingModelError, locate
from covey.privacy.redaction.vision import media
from covey.privacy.redaction.vision.catalogue import FILE, LAYERS
from covey.privacy.redaction.vision.detectors import Faces, People, Text
from covey.privacy.redaction.vision.masks import covers, fill, paint
from covey.privacy.redaction.vision.media import Frame
from covey.privacy.redaction.vision.search import PICTURE, VIDEO, Search


@dataclass(frozen=True)
class MaskedVideo:
    frames: int
    masked_share: float  # of all pixels


class Masker:
    """Covers what the layers find in pictures and video. By default it needs every layer's model.

    A layer outside `require` runs only if its model is installed, and one in `without` never runs.
    `people` is always required.
    """

    def __init__(
        self,
        models: Path | None = None,
        *,
        require: Collection[str] = tuple(LAYERS),
        without: Collection[str] = (),
        threads: int = 1,
    ) -> None:
        check_layers(*require, *without)
        if "people" in without:
            raise InputError("the people layer cannot be left out; only faces and text can")
        installed = {}
        for layer, model in LAYERS.items():
            if layer in without:
                continue
            try:
                installed[layer] = locate(model.name, model.main, models)
            except MissingModelError as error:
                if layer == "people":
                    raise
                if layer in require:
                    raise MissingModelError(
                        f"{error}. Without it, {layer} would stay visible. To accept that, give "
                        f"`covey redact` --without {layer}, or take it out of a robot's "
                        "clips.require"
                    ) from None
        self.layers = tuple(installed)
        self.missing = tuple(layer for layer in LAYERS if layer not in installed)
        self.models = {model.name: model.sha256 for model in installed.values()}
        self._threads = threads
        cv2.setNumThreads(threads)
        paths = {layer: model.folder / FILE for layer, model in installed.items()}
        self._detectors = (
            People(paths["people"], threads),
            Faces(paths["faces"]) if "faces" in paths else None,
            Text(paths["text"], threads) if "text" in paths else None,
        )

    def mask(
        self, frames: Iterable[Frame], out: Path, progress: Progress = silent, *, total: int = 0
    ) -> MaskedVideo:
        """Write a new MP4 file. `total` is for `progress`, where `frames` has no length."""
        count, shares, total = 0, 0.0, total or length_hint(frames)

        def filled() -> Iterator[Frame]:
            nonlocal count, shares
            for frame, cover in covers(media.checked(frames), Search(*self._detectors, VIDEO)):
                pixels, share = fill(frame.pixels, cover)
                count, shares = count + 1, shares + share
                progress("Masking frames", count, max(count, total))
                yield Frame(frame.time_s, pixels)

        media.write_video(filled(), out, self._threads)
        return MaskedVideo(count, shares / count)

    def mask_picture(self, path: Path, out: Path) -> MaskedVideo:
        picture = media.read_picture(path)
        boxes = Search(*self._detectors, PICTURE)(picture, lambda _: True)
        pixels, share = fill(picture, paint(boxes, picture.shape))
        media.write_picture(pixels, out)
        return MaskedVideo(1, share)


def check_layers(*names: str) -> None:
    if unknown := sorted(set(names) - set(LAYERS)):
        raise InputError(f"{unknown[0]}: no such layer; choose from {', '.join(LAYERS)}")


def check_output(path: Path, out: Path) -> bool:
    """Whether `path` is a picture. Raises unless `out` is a new file of a kind that suits it."""
    refuse_existing(out)
    if (kind := media.kind(path)) == "audio":
        raise InputError(f"{path}: it holds no video; audio leaves only as text")
    suffixes = media.PICTURE_SUFFIXES if kind == "picture" else (".mp4",)
    if out.suffix.lower() not in suffixes:
        raise InputError(f"{out}: {path.name} is a {kind}; end the name in {', '.join(suffixes)}")
    return kind == "picture"


def redact_file(path: Path, out: Path, masker: Masker, progress: Progress = silent) -> MaskedVideo:
    """Mask a video into a new MP4 file, or a picture into a new picture.

    One `masker` can serve many files, so its models load once. Returns the number of frames and the
    share that was masked. Raises `InputError` for audio, or if the suffix of `out` does not fit.

        redact_file(Path("walk.mp4"), Path("masked.mp4"), Masker()).masked_share
    """
    if check_output(path, out):
        return masker.mask_picture(path, out)
    return masker.mask(media.read_video(path), out, progress, total=media.count_frames(path))
