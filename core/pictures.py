"""A camera's channel in an episode. Its pictures stay compressed until rows of it are read."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from covey.core.errors import InputError
from covey.core.policy.contract import Camera
from covey.core.values import Array

_JPEG_QUALITY = 95


class PictureSource(ABC):
    """Numbered pictures, which it gives at its camera's size."""

    def __init__(self, camera: Camera) -> None:
        self.camera = camera

    @abstractmethod
    def pixels(self, numbers: Sequence[int]) -> Iterator[Array]:
        """RGB as uint8 [height, width, 3], for rising numbers. InputError if one is damaged."""

    def jpegs(self, numbers: Sequence[int]) -> Iterator[bytes]:
        return (to_jpeg(pixels, self.camera) for pixels in self.pixels(numbers))


class JpegSource(PictureSource):
    """Pictures that are compressed already, so storing them again loses nothing more."""

    @abstractmethod
    def jpegs(self, numbers: Sequence[int]) -> Iterator[bytes]: ...

    def pixels(self, numbers: Sequence[int]) -> Iterator[Array]:
        camera = self.camera
        return (scaled(from_file(jpeg, camera.name), camera) for jpeg in self.jpegs(numbers))


class JpegList(JpegSource):
    def __init__(self, camera: Camera, jpegs: Sequence[bytes]) -> None:
        super().__init__(camera)
        self._jpegs = jpegs

    def jpegs(self, numbers: Sequence[int]) -> Iterator[bytes]:
        return (self._jpegs[number] for number in numbers)


class PictureChannel(NDArrayOperatorsMixin):
    """Stands for float32 [steps, 3 * height * width]: RGB planes from 0 to 1, flattened.

    Indexing decodes only the rows that it names. Any other use as an array decodes them all.
    """

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, source: PictureSource, numbers: Array) -> None:
        self.camera, self._source, self._numbers = source.camera, source, numbers
        self.shape = len(numbers), source.camera.size
        self.size = len(numbers) * source.camera.size

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, tuple):
            if not rows or not isinstance(rows[-1], slice) or len(rows) > 2 or rows[0] is None:
                return np.asarray(np.asarray(self)[rows])
            return np.asarray(self[rows[0]][(..., *rows[1:])])
        numbers, camera = self._numbers[rows], self.camera
        distinct, places = np.unique(numbers, return_inverse=True)
        planes = np.empty((len(distinct), 3, camera.height, camera.width), np.uint8)
        for place, pixels in enumerate(self._source.pixels(distinct.tolist())):
            planes[place] = pixels.transpose(2, 0, 1)
        return np.asarray(planes[places].reshape(*numbers.shape, camera.size) / np.float32(255))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (part[:] if isinstance(part, PictureChannel) else part for part in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        """An array's methods, such as `mean` and `reshape`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may be on a machine that lacks the source's files."""
        return PictureChannel, (JpegList(self.camera, self.jpegs()), np.arange(len(self)))

    def jpegs(self) -> list[bytes]:
        """One for each row."""
        distinct, places = np.unique(self._numbers, return_inverse=True)
        jpegs = list(self._source.jpegs(distinct.tolist()))
        return [jpegs[place] for place in places]

    def part(self, rows: slice) -> "PictureChannel":
        return PictureChannel(self._source, self._numbers[rows])


def picture_channel(source: PictureSource, numbers: Array) -> Array:
    """A channel that shows, at each step, the source's picture of that number."""
    return cast(Array, PictureChannel(source, numbers))


def as_pictures(channel: object) -> PictureChannel | None:
    """None for a channel that is an ordinary array."""
    return channel if isinstance(channel, PictureChannel) else None


def rows_of(channel: Array, rows: slice) -> Array:
    """A part of any channel, without decoding it."""
    pictures = as_pictures(channel)
    return channel[rows] if pictures is None else cast(Array, pictures.part(rows))


def compressed(channel: Array) -> Array:
    """Any channel, with its pictures read from their source and held in memory as JPEG."""
    if (pictures := as_pictures(channel)) is None:
        return channel
    return picture_channel(JpegList(pictures.camera, pictures.jpegs()), np.arange(len(pictures)))


def scaled(pixels: Array, camera: Camera) -> Array:
    """A picture at the camera's size. Each new pixel is the mean of those that it covers."""
    if pixels.shape[:2] == (camera.height, camera.width):
        return pixels
    from PIL import Image

    size = camera.width, camera.height
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BOX))


def to_jpeg(pixels: Array, camera: Camera) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    picture = Image.fromarray(scaled(pixels, camera))
    picture.save(file, "JPEG", quality=_JPEG_QUALITY, subsampling="4:4:4")
    return file.getvalue()


def from_file(data: bytes, source: object) -> Array:
    """The pixels of a JPEG or a PNG."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as picture:
            return np.asarray(picture.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{source}: a picture is damaged ({error}); copy it again") from None
