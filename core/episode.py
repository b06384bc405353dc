"""An episode: the smallest unit that Covey logs, trains on and protects."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date
from itertools import groupby
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AwareDatetime, Field

from covey.core.errors import InputError
from covey.core.pictures import JpegSource, as_pictures, picture_channel
from covey.core.policy.contract import Camera
from covey.core.protocol.gateway import DATED_S, Period
from covey.core.system.files import parse
from covey.core.values import Array, Digest, Label, Name, Value

OBSERVATION = "observation"
ACTION = "action"  # what the robot did
PROPOSED = "proposed"  # what the policy wanted
OPERATOR = "operator"  # 1 where the action was an operator's
AFTER_GAP = "after_gap"  # 1 where steps before this one were left out. Most episodes lack it

EpisodeKind = Literal["demonstration", "takeover", "autonomous"]

_HEADER_KEY = b"covey"
_CAMERA_KEY = b"camera"
_PICTURES_A_GROUP = 32
H = TypeVar("H", bound=Value)


class Place(Value):
    latitude_deg: float = Field(ge=-90, le=90)
    longitude_deg: float = Field(ge=-180, le=180)


class Origin(Value):
    """Where an episode's steps lie in what they were read from, whatever the map or contract."""

    source: str  # a digest
    start_s: float = 0.0  # on the source's own clock
    end_s: float = 0.0
    steps: int = 0
    sketch: tuple[float, ...] = ()  # a few means of its values, which rounding hardly moves


class EpisodeHeader(Value):
    """What is known of an episode beside its steps.

    A robot picks episodes by `demonstration` and `task`, and the privacy guarantee treats both as
    public. So they are settled before the episode begins, and never by what happens in it.
    """

    format: Literal[1, 2] = 2  # 1 has no `period`, `received`, `origin`, `demonstration` or `task`
    started: AwareDatetime
    period: Period | None = None  # to its last step; or without a date, as its importer stated
    received: AwareDatetime | None = None  # when an episode without a date came onto the robot
    origin: Origin | None = None  # of an episode without a date
    place: Place | None = None
    policy_sha256: Digest | None = None
    demonstration: bool = False  # it was declared one, or came from a dataset of them
    task: Label | None = None
    succeeded: bool | None = None
    packaged: bool = False  # it was cut from a package
    failures: tuple[Name, ...] = ()  # the kinds of event that the package showed in it
    energy_j: float | None = None  # likewise

    @property
    def is_dated(self) -> bool:
        return self.started.timestamp() > DATED_S

    @property
    def day(self) -> date:
        return self.started.astimezone(UTC).date()


@dataclass(frozen=True)
class Episode:
    """One attempt at a task, as a `Task` or a `Job` is given it.

    `header` says when it began, which policy ran and how it ended. `channels` holds the logged
    values by name, with one row for each control step. A camera's row is its picture: RGB planes
    [3, height, width] from 0 to 1, flattened. Those are decoded when they are read, so index the
    rows that you need.

        def corrections(episode: Episode):
            return episode.channels[ACTION][episode.channels[OPERATOR][:, 0] > 0]
    """

    header: EpisodeHeader
    channels: Mapping[str, Array]  # each float32 [steps, width]

    @property
    def id(self) -> str:
        """Taken from the content, so that a log imported twice has one privacy budget."""
        return content_id(self.channels[OBSERVATION], self.channels[ACTION])

    @property
    def kind(self) -> EpisodeKind:
        """Whether an operator took over is private: only a clipped contribution may use it."""
        if self.header.demonstration:
            return "demonstration"
        helped = OPERATOR in self.channels and self.channels[OPERATOR].any()
        return "takeover" if helped else "autonomous"


def content_id(observations: Array, actions: Array) -> str:
    digest = hashlib.sha256()
    for values in observations, actions:
        digest.update(np.ascontiguousarray(values, dtype="<f4").tobytes())
    return digest.hexdigest()[:32]


def task_label(text: str) -> str | None:
    """A task's description as a header holds it: on one line, and cut to 200 characters."""
    printable = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
    return " ".join(printable.split())[:200].strip() or None


def pack(header: Value, channels: Mapping[str, Array]) -> bytes:
    """A Parquet file with one row a step, and the header in its metadata. Pictures become JPEG."""
    fields, columns, group_rows = [], [], None
    for name, values in channels.items():
        if (pictures := as_pictures(values)) is None:
            flat = values.astype(np.float32).ravel()
            columns.append(pa.FixedSizeListArray.from_arrays(flat, values.shape[1]))
            fields.append(pa.field(name, columns[-1].type))
        else:
            columns.append(pa.array(pictures.jpegs(), pa.large_binary()))
            camera, group_rows = {_CAMERA_KEY: pictures.camera.to_json()}, _PICTURES_A_GROUP
            fields.append(pa.field(name, pa.large_binary(), metadata=camera))
    sink = pa.BufferOutputStream()
    table = pa.table(columns, schema=pa.schema(fields, {_HEADER_KEY: header.to_json()}))
    pq.write_table(table, sink, group_rows, use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())


def read_header(path: Path) -> EpisodeHeader:
    """A stored episode's header, without reading its steps."""
    try:
        with path.open("rb") as file:
            metadata = pq.read_schema(file).metadata or {}
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: not a Covey log ({error})") from None
    return parse(EpisodeHeader, metadata.get(_HEADER_KEY, b"{}"), path)


def read_episode(path: Path) -> Episode:
    """A stored episode. The file is mapped, so only the pictures that are read take memory."""
    with pa.memory_map(os.fsencode(path)) as file:
        return unpack_episode(file.read_buffer(), path)


def unpack_episode(data: bytes | pa.Buffer, source: object) -> Episode:
    return Episode(*unpack(EpisodeHeader, data, source, pictures=True))


def unpack(
    kind: type[H],
    data: bytes | pa.Buffer,
    source: object,
    *,
    max_values: int = 2**28,
    pictures: bool = False,
) -> tuple[H, dict[str, Array]]:
    """What `pack` was given. Without `pictures`, a file that holds some is refused."""
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        schema = file.schema_arrow
        header = parse(kind, (schema.metadata or {}).get(_HEADER_KEY, b"{}"), source)
        cameras = {
            field.name: parse(Camera, field.metadata[_CAMERA_KEY], source)
            for field in schema
            if pictures
            and field.type == pa.large_binary()
            and _CAMERA_KEY in (field.metadata or {})
        }
        vectors = [field for field in schema if field.name not in cameras]
        if not all(_is_vector(field.type) for field in vectors):
            raise ValueError("a column is not a float32 vector")
        width = sum(field.type.list_size for field in vectors)
        if file.metadata.num_rows * width > max_values:
            raise ValueError(f"more than {max_values:,} values")
        names = [field.name for field in vectors] if cameras else None
        table = file.read(names, use_threads=False)
        channels = {
            name: column.combine_chunks()
            .flatten()
            .to_numpy(zero_copy_only=False)
            .reshape(len(table), column.type.list_size)
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        for name, camera in cameras.items():
            stored = _StoredPictures(camera, data, name, source)
            channels[name] = picture_channel(stored, np.arange(len(table)))
        return header, channels
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{source}: not a Covey log ({error})") from None


class _StoredPictures(JpegSource):
    """A column of JPEGs, read one row group at a time."""

    def __init__(self, camera: Camera, data: bytes | pa.Buffer, name: str, source: object) -> None:
        super().__init__(camera)
        self._data, self._name, self._source = data, name, source
        self._metadata = pq.read_metadata(pa.BufferReader(data))

    def jpegs(self, numbers: Sequence[int]) -> Iterator[bytes]:
        try:
            file = pq.ParquetFile(pa.BufferReader(self._data), metadata=self._metadata)
            rows = self._metadata.row_group(0).num_rows
            for group, inside in groupby(numbers, lambda number: number // rows):
                column = file.read_row_group(group, [self._name], use_threads=False).column(0)
                yield from (column[number % rows].as_py() or b"" for number in inside)
        except (pa.ArrowException, OSError, ValueError, IndexError) as error:
            raise InputError(f"{self._source}: not a Covey log ({error})") from None


def _is_vector(column_type: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(column_type) and column_type.value_type == pa.float32())
