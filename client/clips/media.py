"""Add pictures, terrain and words to a clip, each redacted. A stage that fails raises."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from covey.client.directory import RobotDirectory
from covey.core.data.clip import MAX_LINE, MAX_LINES, Clip, Redaction, TranscriptLine
from covey.core.package.reader import Package
from covey.core.system.temporary import temporary_folder
from covey.privacy.redaction import speech, terrain, text

if TYPE_CHECKING:
    from covey.privacy.redaction.video import Masker

_CELL_M = 0.05


class Redactor:
    """Adds redacted media to clips. It loads each model when a clip first needs it."""

    def __init__(self, directory: RobotDirectory) -> None:
        self._directory, self._limits = directory, directory.settings.clips
        self._threads = directory.settings.threads
        self._models = directory.path / self._limits.models if self._limits.models else None

    def load(self) -> None:
        """Load every model that the settings call for."""
        _ = self._scrubber
        if self._limits.video == "masked":
            _ = self._masker
        if self._limits.speech:
            _ = self._transcriber

    def attach_media(
        self,
        clip: Clip,
        package: Package,
        start_s: float,
        end_s: float,
        *,
        spoken: bool,
        film: bool = True,
    ) -> Clip:
        """Add video, terrain and text. `spoken` says that consent to transcripts covers it."""
        level, used, heights = self._limits.video, list[Any](), None
        filmed = list(self._videos(package, start_s, end_s)) if film and level == "masked" else []
        videos = {camera: data for camera, _, data in filmed}
        if videos:
            used.append(self._masker)
        mapped: dict[str, float] = {}
        if level != "none" and (cloud := next(iter(package.clouds(start_s, end_s)), None)):
            heights = terrain.height_map(cloud.points, cell_m=_CELL_M)
            mapped = {"terrain_cell_m": _CELL_M, "terrain_s": round(cloud.time_s - start_s, 3)}

        texts = list(_written(package, start_s, end_s))
        if spoken and self._limits.speech and (sound := package.sound(start_s, end_s)) is not None:
            used.append(self._transcriber)
            # As one line, so that a number or a name that spans two segments is seen whole.
            if segments := self._transcriber.transcribe(sound):
                transcript = " ".join(segment.text for segment in segments)
                texts.append((segments[0].start_s, "speech", transcript))
        if texts:
            used.append(self._scrubber)
        lines = [
            TranscriptLine.model_validate(
                {
                    "time_s": round(min(max(time_s, 0), end_s - start_s), 2),
                    "source": source,
                    "text": self._scrubber.scrub(" ".join(words.split()))[:MAX_LINE],
                }
            )
            for time_s, source, words in sorted(texts)[:MAX_LINES]
        ]
        redaction = Redaction(
            video="masked" if videos else "none" if heights is None else "terrain",
            layers=tuple(
                layer for model in used for layer in getattr(model, "layers", ("speech",))
            ),
            models={name: digest for redactor in used for name, digest in redactor.models.items()},
        )
        changes = {
            "lines": tuple(lines),
            "redaction": redaction,
            "video_start_s": {camera: first_s for camera, first_s, _ in filmed},
        }
        header = clip.header.model_copy(update=changes | mapped)
        return replace(clip, header=header, terrain=heights, videos=videos)

    def _videos(
        self, package: Package, start_s: float, end_s: float
    ) -> Iterator[tuple[int, float, bytes]]:
        from covey.privacy.redaction.vision.media import Frame

        for camera in package.cameras:
            pictures = iter(package.pictures(camera, start_s, end_s))
            if first := next(pictures, None):
                frames = (
                    Frame(picture.time_s - start_s, picture.pixels)
                    for picture in chain([first], pictures)
                )
                with temporary_folder() as folder:
                    self._masker.mask(frames, out := folder / "masked.mp4")
                    yield camera, round(first.time_s - start_s, 3), out.read_bytes()

    @cached_property
    def _masker(self) -> "Masker":
        from covey.privacy.redaction.video import Masker

        return Masker(self._models, require=self._limits.require, threads=self._threads)

    @cached_property
    def _transcriber(self) -> speech.Transcriber:
        return speech.Transcriber(self._models, threads=self._threads)

    @cached_property
    def _scrubber(self) -> text.Scrubber:
        strict = self._limits.words == "strict"
        return text.Scrubber(self._models, strict=strict, vocabulary=self._limits.vocabulary)


def _written(package: Package, start_s: float, end_s: float) -> Iterator[tuple[float, str, str]]:
    """A command's numbers stay behind: they may be a place."""
    commands = (command for command in package.commands(start_s, end_s) if command.text)
    for (source, words), same in groupby(commands, key=attrgetter("source", "text")):
        yield next(same).time_s - start_s, source, words
    for marker in package.markers():
        if marker.text and start_s <= marker.time_s < end_s:
            yield marker.time_s - start_s, "marker", marker.text
