"""Import a ROS 2 bag: a folder, or one of its files."""

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np
from rosbags.serde import SerdeError

from covey.core.errors import InputError
from covey.core.importing import standard, storage, vision
from covey.core.importing.decoding import UndecodableError, decoder, pick
from covey.core.importing.intake import Intake
from covey.core.importing.mapping import ChannelRule, Map, channel_name
from covey.core.importing.storage import Topic
from covey.core.package.records import Cloud, Picture
from covey.core.system.progress import Progress
from covey.core.text.names import short_list
from covey.core.values import Array

_BUFFER_VALUES = 2**13  # for each channel
_IMAGES = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
_MALFORMED = (
    AssertionError,
    SerdeError,
    struct.error,
    ValueError,
    IndexError,
    AttributeError,
    cv2.error,
)

_Handler: TypeAlias = Callable[[str, float, Any], None]


def read_bag(
    path: Path, files: list[Path], mapping: Map, intake: Intake, progress: Progress
) -> dict[str, int]:
    """Returns the count of each topic's messages."""
    if mapping.channels and not any(rule.topic for rule in mapping.channels.values()):
        raise InputError(f"{path}: a bag, but the map names only columns; give it topics")
    bag = _Bag(path, mapping, intake)
    for done, file in enumerate(files):
        progress("Reading the bag", done, len(files))
        for message in storage.messages(file, intake.scratch, intake.warnings):
            bag.take(*message)
    progress("Reading the bag", len(files), len(files))
    if not bag.counts:
        cause = "; ".join(intake.warnings) or "it was closed empty"
        raise InputError(f"{path}: no whole message ({cause}); record it again")
    bag.finish()
    if path.is_dir() and (metadata := path / "metadata.yaml").is_file():
        with metadata.open(errors="replace") as text:
            named = re.findall(r"([^\s/\\'\"]{1,255}\.(?:mcap|db3))\b", text.read(2**22))
        present = " ".join(file.name for file in files)
        if lost := sorted({name for name in named if name not in present}):
            intake.warnings.append(
                f"metadata.yaml lists {short_list(lost)}, which the folder lacks"
            )
    return dict(sorted(bag.counts.items()))


class _Bag:
    def __init__(self, path: Path, mapping: Map, intake: Intake) -> None:
        self._path, self._map, self._intake = path, mapping, intake
        self.counts: Counter[str] = Counter()
        self._routes: dict[Topic, tuple[Callable[[bytes], Any], list[_Handler]] | None] = {}
        self._buffers: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
        self._widths: dict[tuple[str, str], int] = {}  # both by channel and topic
        self._faults: Counter[tuple[str, str]] = Counter()
        self._unused: list[str] = []
        self._cameras = list(mapping.cameras or ())
        self._cloud_topic = mapping.clouds and mapping.clouds.topic
        self._intrinsics: dict[str, Array] = {}

    def take(self, topic: Topic, time_ns: int, data: bytes) -> None:
        self.counts[topic.name] += 1
        if topic not in self._routes:
            self._routes[topic] = self._route(topic)
        if route := self._routes[topic]:
            decode, handlers = route
            try:
                message, time_s = decode(data), time_ns / 10**9
                if self._map.time.stamp == "header":
                    time_s = _stamp_s(message)
                for handle in handlers:
                    handle(topic.name, time_s, message)
            except UndecodableError as error:
                self._faults[topic.name, str(error)] += 1
            except _MALFORMED:
                self._faults[topic.name, f"they do not fit {topic.kind}"] += 1

    def finish(self) -> None:
        """Where several topics give one channel, the busiest gets its name."""
        warnings, spools = self._intake.warnings, self._intake.spools
        for key in self._buffers:
            self._flush(*key)
        sources = defaultdict(list)
        for channel, topic in sorted(self._widths):
            sources[channel].append(topic)
        for channel, topics in sources.items():
            rows = {topic: spools[f"{channel} {topic}"].rows for topic in topics}
            chosen = max(rows, key=rows.__getitem__)
            for topic in topics:
                name = f"{channel}.{standard.own_name(topic)}" if topic != chosen else channel
                spools[channel_name(name)] = spools.pop(f"{channel} {topic}")
            if len(topics) > 1:
                choice = f"took {chosen}, but a map can choose"
                warnings.append(f"{channel}: {short_list(topics)} all give it; {choice}")
        for (topic, fault), count in self._faults.items():
            warnings.append(f"{topic}: left out {count} of {self.counts[topic]} messages: {fault}")
        if self._unused:
            warnings.append(f"not imported without a map: {short_list(sorted(set(self._unused)))}")
        wanted = [rule.topic for rule in self._map.channels.values()]
        if absent := {*wanted, *self._cameras, self._cloud_topic} - {None, *self.counts}:
            warnings.append(
                f"the map names {short_list(sorted(map(str, absent)))}, but the bag does not"
            )
        if len(self._cameras) > 1 and self._map.cameras is None:
            warnings.append(f"numbered the cameras as they first came: {short_list(self._cameras)}")
        if self._intake.records["clouds"] and not self._map.clouds:
            warnings.append(
                f"{self._cloud_topic}: took its sensor as level and at the body's centre; "
                "place it under [clouds] in the map"
            )

    def _route(self, topic: Topic) -> tuple[Callable[[bytes], Any], list[_Handler]] | None:
        rules = {
            name: rule for name, rule in self._map.channels.items() if rule.topic == topic.name
        }
        handlers = [self._mapped(topic, name, rule) for name, rule in rules.items()]
        if read := standard.reader_for(topic, self._map.joints):

            def unmapped(name: str, time_s: float, message: Any) -> None:
                for channel, row in read(message).items():
                    if channel not in self._map.channels:
                        self._buffer_row(channel, name, time_s, row)

            handlers.append(unmapped)
        others: dict[str, _Handler] = {
            "std_msgs/msg/String": self._text,
            "sensor_msgs/msg/CameraInfo": self._calibrate,
            "sensor_msgs/msg/PointCloud2": self._cloud,
            **dict.fromkeys(_IMAGES, self._image),
        }
        if topic.kind in others:
            if topic.kind.startswith("sensor") and not self._intake.wants_pictures:
                return None
            handlers.append(others[topic.kind])
        if not handlers:
            if not topic.kind.startswith("rcl_interfaces/"):
                self._unused.append(topic.name)
            return None
        try:
            return decoder(topic, self._map.definitions), handlers
        except UndecodableError as error:
            if rules:
                raise InputError(f"{self._path}: cannot read {topic.name}: {error}") from None
            self._intake.warnings.append(f"{topic.name}: left out, for {error}")
            return None

    def _mapped(self, topic: Topic, channel: str, rule: ChannelRule) -> _Handler:
        read = standard.reader_for(topic, self._map.joints)

        def handle(name: str, time_s: float, message: Any) -> None:
            if rule.fields:
                try:
                    row = [value for field in rule.fields for value in pick(message, field)]
                except UndecodableError as error:
                    raise InputError(f"{self._path}: {name}: {error}") from None
                self._buffer_row(channel, name, time_s, row)
            elif read is None:
                raise InputError(f"{self._path}: {name} is a {topic.kind}; give {channel} fields")
            elif channel in (rows := read(message)) or len(rows) == 1:
                self._buffer_row(
                    channel, name, time_s, rows.get(channel) or next(iter(rows.values()))
                )
            elif rows:
                raise UndecodableError(f"they give {short_list(list(rows))}, and not {channel}")

        return handle

    def _buffer_row(self, channel: str, topic: str, time_s: float, row: Sequence[float]) -> None:
        if not row:
            raise UndecodableError(f"they hold no values for {channel}")
        if len(row) != (width := self._widths.setdefault((channel, topic), len(row))):
            raise UndecodableError(f"they do not hold {width} values, as the first did")
        (buffer := self._buffers[channel, topic]).append([time_s, *row])
        if len(buffer) * width >= _BUFFER_VALUES:
            self._flush(channel, topic)

    def _flush(self, channel: str, topic: str) -> None:
        if buffer := self._buffers[channel, topic]:
            rows = np.array(buffer, float)
            buffer.clear()
            values = rows[:, 1:]
            if rule := self._map.channels.get(channel):
                values = rule.convert(values, self._map.missing)
                if fault := rule.outside(rows[:, 1:], values):
                    where = f"{topic} at {rows[fault[0], 0]:.3f} s"
                    raise InputError(f"{self._path}: {where}: {channel} {fault[1]}")
            elif self._map.missing:
                values = ChannelRule(topic=topic).convert(values, self._map.missing)
            self._intake.add(f"{channel} {topic}", rows[:, 0], values, self._path)

    def _text(self, topic: str, time_s: float, message: Any) -> None:
        self._intake.record(standard.from_text(topic, time_s, message.data))

    def _calibrate(self, topic: str, time_s: float, message: Any) -> None:
        self._intrinsics[message.header.frame_id] = message.k

    def _cloud(self, topic: str, time_s: float, message: Any) -> None:
        self._points(topic, time_s, vision.cloud_points(message))

    def _image(self, topic: str, time_s: float, message: Any) -> None:
        if getattr(message, "encoding", "") in vision.DEPTH:
            if (intrinsics := self._intrinsics.get(message.header.frame_id)) is None:
                raise UndecodableError("depth needs a CameraInfo of the same frame before it")
            self._points(topic, time_s, vision.depth_points(message, intrinsics))
        elif topic in self._cameras or self._map.cameras is None:
            picture = Picture(time_s, vision.pixels(message))
            if topic not in self._cameras:
                self._cameras.append(topic)
            self._intake.picture(self._cameras.index(topic), picture)

    def _points(self, topic: str, time_s: float, points: Array) -> None:
        self._cloud_topic = self._cloud_topic or topic
        if topic == self._cloud_topic:
            self._intake.record(Cloud(time_s, vision.in_body(points, self._map.clouds)))
        elif not self._map.clouds:
            raise UndecodableError(f"{self._cloud_topic} came first; choose under [clouds]")


def _stamp_s(message: Any) -> float:
    with suppress(AttributeError):
        return float(message.header.stamp.sec + message.header.stamp.nanosec / 10**9)
    raise UndecodableError('they have no header; use time.stamp = "received"')
