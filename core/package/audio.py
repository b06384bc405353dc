"""Sound: 16-bit mono in the journal, and Opus in a finished package.

The Opus file has no gaps. The manifest's stretches say when each part of it was heard.
"""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av

from covey.core.package.manifest import FileRange
from covey.core.values import Array

RATE_HZ = 16_000
Heard = tuple[float, Array]  # when it began, and int16 [samples]

_JITTER_S = 0.1  # a block that starts this near to the end of the last one continues it
_OPUS_HZ = 48_000  # Opus counts in these, whatever it was given
_PACKET = 320  # samples


class Microphone:
    """Joins blocks of any rate into runs at `RATE_HZ`."""

    def __init__(self) -> None:
        self._resampler = av.AudioResampler("s16", "mono", RATE_HZ)
        self._start_s, self._rate_hz, self._samples_in, self._samples_out = 0.0, 0, 0, 0

    def hear(self, time_s: float, samples: Array, rate_hz: int) -> list[Heard]:
        """`samples` are float32 [n]."""
        heard = []
        drift_s = time_s - self._start_s - self._samples_in / rate_hz
        if rate_hz != self._rate_hz or abs(drift_s) > _JITTER_S:
            heard = self.end()
            self._start_s, self._rate_hz = time_s, rate_hz
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate_hz
        self._samples_in += len(samples)
        return heard + self._timed(self._resampler.resample(frame))

    def end(self) -> list[Heard]:
        heard = self._timed(self._resampler.resample(None)) if self._samples_in else []
        self._resampler = av.AudioResampler("s16", "mono", RATE_HZ)
        self._rate_hz = self._samples_in = self._samples_out = 0
        return heard

    def _timed(self, frames: Iterable[av.AudioFrame]) -> list[Heard]:
        heard = []
        for frame in frames:
            heard.append((self._start_s + self._samples_out / RATE_HZ, frame.to_ndarray()[0]))
            self._samples_out += frame.samples
        return heard


def write(path: Path, earlier: Path | None, heard: Iterable[Heard]) -> tuple[FileRange, ...]:
    """Copy the earlier file without decoding it, and add to it. Returns the new stretches."""
    runs: list[tuple[float, int, int]] = []
    with av.open(str(path.absolute()), "w", format="ogg") as container:
        stream = container.add_stream("libopus", RATE_HZ, layout="mono")
        stream.bit_rate, stream.format = 32_000, av.AudioFormat("s16")
        container.start_encoding()
        step, count = _PACKET * _OPUS_HZ // RATE_HZ, 0
        delay = int.from_bytes((stream.codec_context.extradata or b"")[10:12], "little")  # RFC 7845

        def add(packets: Iterable[bytes]) -> None:
            nonlocal count
            for data in packets:
                packet = av.Packet(data)
                packet.stream, packet.time_base = stream, Fraction(1, _OPUS_HZ)
                packet.pts = packet.dts = count * step - delay
                packet.duration = step
                container.mux(packet)
                count += 1

        if earlier:
            with av.open(str(earlier.absolute()), "r", format="ogg") as old:
                add(bytes(packet) for packet in old.demux(audio=0) if packet.size)
        position = count * _PACKET
        for time_s, samples in heard:
            if runs and abs(time_s - runs[-1][0] - runs[-1][2] / RATE_HZ) < 1 / RATE_HZ:
                runs[-1] = (*runs[-1][:2], runs[-1][2] + len(samples))
            else:
                runs.append((time_s, position, len(samples)))
            frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE_HZ, position, Fraction(1, RATE_HZ)
            add(map(bytes, stream.encode(frame)))
            position += len(samples)
        add(map(bytes, stream.encode(None)))
    return tuple(
        FileRange(start_s=start_s, end_s=start_s + size / RATE_HZ, offset=offset, size=size)
        for start_s, offset, size in runs
    )


def read(path: Path, stretch: FileRange, start_s: float, end_s: float) -> Iterator[Heard]:
    """At least the part of the stretch that lies in the window."""
    origin_s = stretch.start_s - stretch.offset / RATE_HZ
    with av.open(str(path.absolute()), "r", format="ogg") as container:
        if (seek_s := max(start_s, stretch.start_s) - origin_s - 0.5) > 0:  # the decoder settles
            container.seek(int(seek_s * av.time_base))
        resampler, position = av.AudioResampler("s16", "mono", RATE_HZ), None
        for decoded in container.decode(audio=0):
            if position is None:
                position = round(max(decoded.time or 0, 0) * RATE_HZ)
            for frame in resampler.resample(decoded):
                first = max(stretch.offset - position, 0)
                last = max(stretch.offset + stretch.size - position, 0)
                if len(samples := frame.to_ndarray()[0, first:last]):
                    yield origin_s + (position + first) / RATE_HZ, samples
                position += frame.samples
            if origin_s + position / RATE_HZ >= min(end_s, stretch.end_s):
                return
