"""Formats, metadata and failures, with tiny networks that always give the same box."""

import av
import numpy as np
import pytest
from PIL import Image

from covey.core.errors import InputError
from covey.privacy.redaction.models import MissingModelError
from covey.privacy.redaction.video import Masker, redact_file
from covey.privacy.redaction.vision import media
from covey.privacy.redaction.vision.masks import FILL
from covey.privacy.redaction.vision.media import Frame
from tests.privacy.redaction.video_support import encode, install_faces, install_people

SECRET = "12 Acacia Avenue"


@pytest.fixture
def masker(tmp_path):
    return Masker(install_people(tmp_path / "models"), require=())


def scene(count=4, height=96, width=128):
    """Blue, with a white top left corner."""
    pixels = np.full((height, width, 3), (20, 40, 220), np.uint8)
    pixels[:16, :16] = 255
    return [Frame(number / 30, pixels) for number in range(count)]


def assert_upright_and_masked(pixels):
    assert pixels.shape == (96, 128, 3)
    assert pixels[2:12, 2:12].min() > 220
    assert np.abs(pixels[40:56, 54:74].astype(int) - FILL).max() < 12
    assert pixels[-8:, -8:, 2].min() > 200


@pytest.mark.parametrize(
    ("codec", "name"),
    [
        ("libx264", "a.mp4"),
        ("libx265", "a.mp4"),
        ("libsvtav1", "a.mkv"),
        ("libx264", "a.ts"),
        ("libx264", "a.h264"),
        ("mpeg4", "a.avi"),
    ],
)
def test_any_codec_comes_out_as_masked_h264(tmp_path, masker, codec, name):
    done = redact_file(encode(tmp_path / name, scene(), codec), out := tmp_path / "b.mp4", masker)
    assert (done.frames, done.masked_share) == (4, pytest.approx(0.09, abs=0.01))
    with av.open(out) as container:
        assert [stream.codec.name for stream in container.streams] == ["h264"]
    assert media.count_frames(out) == 4
    for frame in media.read_video(out):
        assert_upright_and_masked(frame.pixels)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotation_in_the_metadata_is_applied(tmp_path, masker, turns):
    stored = [Frame(frame.time_s, np.rot90(frame.pixels, -turns)) for frame in scene(2)]
    redact_file(encode(tmp_path / "a.mp4", stored, degrees=90 * turns), tmp_path / "b.mp4", masker)
    with av.open(tmp_path / "b.mp4") as container:
        frame = next(container.decode(video=0))
    assert frame.rotation == 0
    assert_upright_and_masked(frame.to_ndarray(format="rgb24"))


def test_uneven_times_are_kept_but_start_at_zero(tmp_path, masker):
    times = [0, 0.01, 0.5, 0.5, 0.533, 4.2]
    frames = [Frame(1.79e9 + time_s, scene()[0].pixels) for time_s in times]
    masker.mask(frames, tmp_path / "a.mp4")
    redact_file(tmp_path / "a.mp4", tmp_path / "b.mp4", masker)
    for name in "a.mp4", "b.mp4":
        with av.open(tmp_path / name) as container:
            assert [frame.time for frame in container.decode()] == pytest.approx(times, abs=1e-4)


def test_no_audio_metadata_thumbnail_or_subtitle_survives(tmp_path, masker):
    (tmp_path / "a.srt").write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{SECRET}\n")
    Image.fromarray(scene()[0].pixels).save(tmp_path / "cover.jpg")
    with (
        av.open(encode(tmp_path / "plain.mp4", scene())) as plain,
        av.open(tmp_path / "a.srt") as subtitles,
        av.open(tmp_path / "a.mkv", "w") as container,
    ):
        container.metadata.update(location=SECRET, creation_time="2031-02-03T04:05:06Z")
        copies = [
            container.add_stream_from_template(source.streams[0]) for source in (plain, subtitles)
        ]
        copies[0].metadata["title"] = SECRET
        sound = container.add_stream("libopus", 48_000, layout="mono")
        container.add_attachment("cover.jpg", "image/jpeg", (tmp_path / "cover.jpg").read_bytes())
        for source, copy in zip((plain, subtitles), copies, strict=True):
            for packet in source.demux():
                if packet.size:
                    packet.stream = copy
                    container.mux(packet)
        samples = av.AudioFrame.from_ndarray(np.ones((1, 4800), np.int16), "s16", "mono")
        samples.sample_rate = 48_000
        container.mux(sound.encode(samples) + sound.encode())
    with av.open(tmp_path / "a.mkv") as container:
        assert [stream.type for stream in container.streams] == [
            "video",
            "subtitle",
            "audio",
            "video",
        ]
    assert (tmp_path / "a.mkv").read_bytes().count(SECRET.encode()) == 3

    redact_file(tmp_path / "a.mkv", out := tmp_path / "b.mp4", masker)
    assert SECRET.encode() not in out.read_bytes()
    with av.open(out) as container:
        (stream,) = container.streams
        assert set(container.metadata) == {"major_brand", "minor_version", "compatible_brands"}
        assert set(stream.metadata) <= {"language", "handler_name", "vendor_id"}


@pytest.mark.parametrize("suffix", media.PICTURE_SUFFIXES)
def test_a_picture_is_turned_upright_and_loses_its_exif(tmp_path, masker, suffix):
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, SECRET  # orientation, description
    stored = Image.fromarray(np.rot90(scene()[0].pixels))
    stored.save(path := tmp_path / "a.jpg", exif=exif, comment=SECRET, quality=95)
    redact_file(path, out := tmp_path / f"b{suffix}", masker)
    assert SECRET.encode() in path.read_bytes()
    assert SECRET.encode() not in out.read_bytes()
    with Image.open(out) as picture:
        assert_upright_and_masked(np.asarray(picture))


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.full((8, 8), 100 * 256, np.uint16)).save(tmp_path / "a.png")
    assert (media.read_picture(tmp_path / "a.png") == 100).all()


@pytest.mark.parametrize(("height", "width"), [(1, 1), (33, 47), (16, 900)])
def test_odd_and_changing_sizes_are_written(tmp_path, masker, height, width):
    frames = [*scene(2, height, width), Frame(1, scene()[0].pixels)]
    masker.mask(frames, tmp_path / "a.mp4")
    shapes = [frame.pixels.shape for frame in media.read_video(tmp_path / "a.mp4")]
    assert shapes == [(height + height % 2, width + width % 2, 3)] * 3


def test_a_frame_too_dark_to_search_is_covered_whole(tmp_path, masker):
    frames = [Frame(frame.time_s, frame.pixels // 20) for frame in scene()]
    assert masker.mask(frames, tmp_path / "a.mp4").masked_share == 1


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "no frames"),
        ([*scene(), Frame(9, scene()[0].pixels), *scene()], "frame 5: its time is 0.0"),
        ([Frame(float("nan"), scene()[0].pixels)], "its time is nan"),
        ([Frame(0, np.zeros((8, 8), np.uint8))], r"give uint8 \(h, w, 3\)"),
    ],
)
def test_bad_frames_leave_no_file(tmp_path, masker, frames, message):
    with pytest.raises(InputError, match=message):
        masker.mask(frames, tmp_path / "out" / "a.mp4")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["a.mp4", "a.png", "a.jpg"])
@pytest.mark.parametrize("kept", [0.0, 0.01, 0.6])
def test_a_file_cut_short_is_refused(tmp_path, masker, name, kept):
    noise = np.random.default_rng(0).integers(0, 255, (8, 96, 128, 3), np.uint8)
    if (path := tmp_path / name).suffix == ".mp4":
        media.write_video((Frame(number / 30, pixels) for number, pixels in enumerate(noise)), path)
    else:
        media.write_picture(noise[0], path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        redact_file(path, tmp_path / f"b{path.suffix}", masker)
    assert {file.name for file in tmp_path.iterdir()} == {name, "models"}


def test_a_playlist_cannot_bring_in_another_file(tmp_path, masker):
    encode(tmp_path / "other.mp4", scene())
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="not a whole video"):
        redact_file(tmp_path / "a.mp4", tmp_path / "b.mp4", masker)


def test_an_existing_file_is_never_replaced(tmp_path, masker):
    (out := tmp_path / "a.mp4").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        masker.mask(scene(), out)
    assert out.read_text() == "mine"


def test_a_missing_layer_is_listed_unless_it_is_required(tmp_path, masker):
    assert (masker.layers, masker.missing) == (("people",), ("faces", "text"))
    with pytest.raises(MissingModelError, match="yunet"):
        Masker(tmp_path / "models")
    with pytest.raises(MissingModelError, match="detr-resnet-50"):
        Masker(tmp_path / "nowhere")
    with pytest.raises(InputError, match="plates: no such layer"):
        Masker(tmp_path / "models", require=["plates"])


@pytest.mark.parametrize("name", ["detr-resnet-50", "yunet", "pp-ocrv6-small-det"])
def test_a_damaged_model_stops_the_work_even_in_an_optional_layer(tmp_path, name):
    (folder := install_people(tmp_path) / name).mkdir(exist_ok=True)
    (folder / "model.onnx").write_text("<html>")
    with pytest.raises(InputError, match=f"{name}/model.onnx: not the model"):
        Masker(tmp_path, require=())


def test_a_model_that_gives_nan_is_not_taken_to_have_found_nothing(tmp_path):
    with pytest.raises(InputError, match="not finite"):
        Masker(install_people(tmp_path, score=np.nan), require=()).mask(scene(), tmp_path / "a.mp4")


def test_the_face_layer_covers_its_box_with_a_margin(tmp_path):
    masker = Masker(install_faces(install_people(tmp_path, score=0)), without=["text"])
    assert (masker.layers, list(masker.models)) == (
        ("people", "faces"),
        ["detr-resnet-50", "yunet"],
    )
    media.write_picture(scene(1, 32, 32)[0].pixels, tmp_path / "a.png")
    redact_file(tmp_path / "a.png", tmp_path / "b.png", masker)
    rows, columns = np.nonzero((media.read_picture(tmp_path / "b.png") == FILL).all(2))
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (9, 22, 1, 14)
