import re
import wave

import av
import numpy as np
import pytest

from covey.core.errors import InputError
from covey.privacy.redaction import speech, text
from covey.privacy.redaction.language import digits
from covey.privacy.redaction.language.words import split
from covey.privacy.redaction.models import MissingModelError


def write_wav(path, samples, rate_hz):
    """Samples [time, channels]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate_hz, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


@pytest.mark.parametrize(("rate_hz", "channels"), [(8000, 1), (44100, 2), (16000, 6)])
def test_every_channel_is_heard_at_16_khz(tmp_path, rate_hz, channels):
    for channel in range(channels):
        samples = np.zeros((rate_hz, channels))
        samples[:, channel] = 0.8 * np.sin(2 * np.pi * 440 * np.arange(rate_hz) / rate_hz)
        read = speech.read_audio(write_wav(tmp_path / "tone.wav", samples, rate_hz))
        assert (read.shape, read.dtype) == ((16_000,), np.float32)
        assert np.abs(np.fft.rfft(read)).argmax() == 440
        assert read.max() == pytest.approx(0.8 / channels, rel=0.05)


@pytest.mark.parametrize("content", [None, b"", b"not audio" * 100])
def test_an_unreadable_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "sound.opus").write_bytes(content)
    with pytest.raises(InputError, match=r"sound\.opus: cannot be read as audio"):
        speech.read_audio(tmp_path / "sound.opus")


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "other.wav", np.zeros((8000, 1)), 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match="cannot be read as audio"):
        speech.read_audio(tmp_path / "list.wav")


def test_a_picture_has_no_audio_track(tmp_path):
    (tmp_path / "dot.pgm").write_bytes(b"P5 1 1 255 x")
    with pytest.raises(InputError, match="no audio track"):
        speech.read_audio(tmp_path / "dot.pgm")


def test_too_long_a_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(speech, "MAX_AUDIO_S", 1)
    with pytest.raises(InputError, match="longer than 1 s"):
        speech.read_audio(write_wav(tmp_path / "long.wav", np.zeros((16_000, 1)), 8000))


def test_a_folder_without_the_model_or_its_tokenizer_is_refused(tmp_path):
    with pytest.raises(MissingModelError, match=r"model\.bin"):
        speech.Transcriber(tmp_path)
    (tmp_path / speech.WHISPER.name).mkdir()
    (tmp_path / speech.WHISPER.name / speech.WHISPER.main).touch()
    with pytest.raises(MissingModelError, match=r"tokenizer\.json"):
        speech.Transcriber(tmp_path)


@pytest.fixture(scope="module")
def transcriber():
    return speech.Transcriber()


@pytest.fixture(scope="module")
def scrubbers():
    return text.Scrubber(), text.Scrubber(strict=True)


def through_opus(samples, path):
    with av.open(path, "w") as container:
        stream = container.add_stream("libopus", rate=16_000, layout="mono")
        stream.bit_rate = 24_000
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return speech.read_audio(path)


@pytest.mark.real_data
def test_a_spoken_name_is_heard_at_its_time_and_removed(data, transcriber, scrubbers, tmp_path):
    clip = speech.read_audio(next(data.glob("speech/**/*0870.wav")))
    samples = through_opus(np.pad(clip, 5 * speech.RATE_HZ), tmp_path / "clip.opus")
    segments = transcriber.transcribe(samples)
    said = " ".join(segment.text for segment in segments)
    assert "john dashwood" in said.lower()
    assert segments[0].start_s == pytest.approx(5, abs=1)
    assert segments[-1].end_s == pytest.approx(12, abs=1)
    for scrubber in scrubbers:
        assert not re.search(
            "(?i)john|dash|wood", scrubber.scrub(said) + scrubber.scrub(said.lower())
        )
    assert "in his power to do for them" in scrubbers[0].scrub(said)


@pytest.mark.real_data
@pytest.mark.parametrize("speaker", ["george", "jackson", "lucas"])
@pytest.mark.parametrize("number", ["4155550132", "2079460868"])
def test_a_spoken_phone_number_is_heard_and_removed(data, transcriber, scrubbers, speaker, number):
    parts = [speech.read_audio(data / f"speech/fsdd/{digit}_{speaker}_0.wav") for digit in number]
    segments = transcriber.transcribe(np.concatenate([np.pad(part, 1600) for part in parts]))
    heard = [word for segment in segments for word in split(segment.text) if digits.is_number(word)]
    assert sum(len(word.key) if word.key.isdigit() else 1 for word in heard) >= 7
    for scrubber in scrubbers:
        for segment in segments:
            assert not any(map(digits.is_number, split(scrubber.scrub(segment.text))))


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("level", "length"), [(0, 0), (0, 80_000), (1e-4, 80_000), (0.1, 80_000), (0.1, 1)]
)
def test_silence_and_noise_give_no_words(transcriber, level, length):
    noise = level * np.random.default_rng(0).standard_normal(length, np.float32)
    assert transcriber.transcribe(noise) == []


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros((100, 2), np.float32), "one channel of floats"),
        (np.zeros(100, np.int16), "one channel of floats"),
        (np.full(100, np.nan, np.float32), "NaN"),
        (np.broadcast_to(np.float32(0), 3601 * 16_000), "longer than 3,600 s"),
    ],
)
def test_bad_samples_are_refused(transcriber, samples, cause):
    with pytest.raises(InputError, match=cause):
        transcriber.transcribe(samples)
