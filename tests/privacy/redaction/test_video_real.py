"""The real models on real pictures. The judge is deface's detector, which Covey does not use."""

import csv
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from covey.privacy.redaction.models import locate
from covey.privacy.redaction.video import Masker, redact_file
from covey.privacy.redaction.vision import media
from covey.privacy.redaction.vision.catalogue import FILE, PEOPLE, TEXT
from covey.privacy.redaction.vision.detectors import People, Text
from covey.privacy.redaction.vision.masks import FILL, paint
from covey.privacy.redaction.vision.media import Frame
from covey.privacy.redaction.vision.search import PICTURE
from tests.privacy.redaction.video_support import encode

pytestmark = pytest.mark.real_data

QUEUE, WALK = "intel/one-by-one-person-detection.mp4", "assist_iot/adl/02_walking_quickly.mp4"


def packaged(package, name):
    return Path(find_spec(package).origin).parent / name


def photograph(name):
    return media.read_picture(packaged("skimage", f"data/{name}"))


def grey(pixels):
    return np.abs(pixels.astype(np.int16) - FILL).max(2) < 8


def folder_with(models, files):
    for model, path in {PEOPLE.name: locate(PEOPLE.name, FILE).folder / FILE, **files}.items():
        (models / model).mkdir()
        (models / model / FILE).symlink_to(path)
    return models


@pytest.fixture(scope="module")
def masker(tmp_path_factory):
    """With no face layer, whatever is installed."""
    return Masker(folder_with(tmp_path_factory.mktemp("models"), {}), require=(), threads=2)


@pytest.fixture(scope="module")
def judge():
    """Faces [n, 5] at deface's own threshold. With its weights held constant, it runs faster."""
    from deface.centerface import CenterFace, default_onnx_path

    model = onnx.load(default_onnx_path)
    del model.graph.input[1:]
    model.ir_version = 7
    detector = CenterFace(backend="onnxrt", override_execution_provider="CPUExecutionProvider")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    detector.sess = onnxruntime.InferenceSession(
        detector.dynamicize_shapes(model).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda pixels: detector(np.ascontiguousarray(pixels), threshold=0.2)[0]


def distinct(frames):
    """All but the frames in which no block of 4 by 4 pixels differs from the last one given."""
    last = None
    for frame in frames:
        small = cv2.resize(frame.pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
        if last is None or cv2.absdiff(small, last).max() > 24:
            last = small
            yield frame


@pytest.mark.parametrize(
    ("name", "count", "floor", "visible"),
    [(QUEUE, 1394, np.s_[260:], 0.55), (WALK, 102, np.s_[560:630, 560:800], 0.2)],
    ids=["queue", "walk"],
)
def test_no_face_is_left_and_the_floor_shows(
    data, tmp_path, masker, judge, name, count, floor, visible
):
    source, out = data / "video" / name, tmp_path / "out.mp4"
    samples = islice(media.read_video(source), 0, None, 5)
    assert any((judge(frame.pixels)[:, 4] > 0.6).any() for frame in samples)
    done = redact_file(source, out, masker)
    assert done.frames == media.count_frames(out) == count
    assert done.masked_share < 0.5
    assert [
        frame.time_s for frame in distinct(media.read_video(out)) if len(judge(frame.pixels))
    ] == []
    shown = np.mean([~grey(frame.pixels[floor][::8, ::8]) for frame in media.read_video(out)])
    assert shown > visible


@pytest.mark.parametrize(
    ("codec", "turns", "degrees", "gain"),
    [
        pytest.param("libx265", 2, 0, 1, id="upside-down HEVC"),
        pytest.param("libsvtav1", 1, 0, 1, id="sideways AV1"),
        pytest.param("libx264", -1, 90, 0.12, id="dark, and rotated by metadata"),
    ],
)
def test_faces_go_from_awkward_video_at_an_uneven_rate(
    data, tmp_path, masker, judge, codec, turns, degrees, gain
):
    walk = list(islice(media.read_video(data / "video" / WALK), 18, 32))
    noise, frames = np.random.default_rng(0), []
    for number in 0, 1, 2, 7, 8, 13:
        pixels = walk[number].pixels[:640, :896] * gain + noise.normal(0, 1.5, (640, 896, 1))
        frames.append(Frame(number / 30, np.rot90(pixels.clip(0, 255).astype(np.uint8), turns)))
    source, out = encode(tmp_path / "in.mp4", frames, codec, degrees), tmp_path / "out.mp4"
    assert redact_file(source, out, masker).masked_share < 0.6

    def restored(path):
        for frame in media.read_video(path):
            pixels = np.rot90(frame.pixels, 0 if degrees else -turns)
            yield grey(pixels), (pixels / gain).clip(0, 255).astype(np.uint8)

    faces = 0
    for (_, before), (covered, _) in zip(restored(source), restored(out), strict=True):
        for left, top, right, bottom, score in judge(before):
            if score > 0.5:
                faces += 1
                assert covered[int(top) : int(bottom), int(left) : int(right)].all()
    assert faces >= 4


@pytest.mark.parametrize(
    ("name", "box"),  # model-labelled
    [
        ("astronaut.png", (0.04, 0.03, 0.71, 1.0)),
        ("motorcycle_left.png", (0.16, 0.15, 0.93, 0.9)),
    ],
)
def test_the_exported_network_puts_a_sure_box_on_the_subject(name, box):
    found = People(locate(PEOPLE.name, FILE).folder / FILE, 2)(photograph(name), 400**2)
    best = found.bodies.argmax()
    assert found.bodies[best] > 0.98
    margin = np.tile(found.boxes[best, 2:] - found.boxes[best, :2], 2) / 12 * (1, 1, -1, -1)
    assert found.boxes[best] + margin == pytest.approx(box, abs=0.05)


def test_an_upside_down_portrait_is_covered_and_a_cup_is_not(tmp_path, masker):
    media.write_picture(np.rot90(photograph("astronaut.png")[::2, ::2], 2), tmp_path / "a.png")
    media.write_picture(photograph("coffee.png")[::3, ::3], tmp_path / "b.png")
    assert redact_file(tmp_path / "b.png", tmp_path / "d.png", masker).masked_share < 0.1
    redact_file(tmp_path / "a.png", tmp_path / "c.png", masker)
    assert grey(np.rot90(media.read_picture(tmp_path / "c.png"), 2))[10:250, 40:170].all()


def test_the_lines_of_real_receipts_are_covered(data):
    text, shares = Text(packaged("rapidocr", "models/PP-OCRv6_det_small.onnx"), 2), []
    for path in sorted((data / "text" / "sroie" / "img").iterdir()):
        picture = media.read_picture(path)
        covered = paint(text(picture, PICTURE.text), picture.shape)
        assert covered.mean() < 0.7
        with (path.parents[1] / "box" / f"{path.stem}.csv").open() as file:
            for row in csv.reader(file):
                left, top, _, _, right, bottom = map(int, row[:6])
                shares.append(covered[top:bottom, left:right].mean())
    assert np.mean(np.array(shares) >= 0.9) >= 0.97


def test_the_text_layer_covers_a_burnt_in_clock(data, tmp_path):
    copy = packaged("rapidocr", "models/PP-OCRv6_det_small.onnx")
    with_text = Masker(folder_with(tmp_path, {TEXT.name: copy}), require=["text"], threads=2)
    first = next(media.read_video(data / "video" / WALK))
    with_text.mask([first], tmp_path / "out.mp4")
    assert not grey(first.pixels)[672:706, 710:1270].any(0).all()
    assert grey(next(media.read_video(tmp_path / "out.mp4")).pixels)[672:706, 710:1270].all()
