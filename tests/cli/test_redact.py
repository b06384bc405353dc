import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from covey.cli.logs_and_clips.redact import redact
from covey.core.errors import InputError
from covey.privacy.redaction.speech import read_audio
from covey.privacy.redaction.vision.media import Frame, count_frames, write_picture
from tests.privacy.redaction.video_support import encode, install_faces, install_people
from tests.support import covey


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = np.full((64, 64, 3), 200, np.uint8)
    encode(tmp_path / "a.mp4", [Frame(number / 30, pixels) for number in range(3)])
    write_picture(pixels, tmp_path / "a.png")
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(3200))
    (tmp_path / "notes.txt").write_text("mine")
    install_people(tmp_path / "models")
    return tmp_path


def run(arguments, text=None):
    (app := typer.Typer()).command()(redact)
    return CliRunner().invoke(app, arguments.split(), text, catch_exceptions=False)


def test_it_prints_one_object_and_warns_of_the_layers_that_were_left_out(folder):
    install_faces(folder / "models")
    done = run("a.mp4 --out b.mp4 --models models --without faces --without text --json")
    result = json.loads(done.stdout)
    assert (result["layers"], result["frames"], count_frames(folder / "b.mp4")) == (
        ["people"],
        3,
        3,
    )
    assert result["masked_share"] == pytest.approx(0.09, abs=0.02)
    assert "warning: faces and text may be visible, since only people ran" in done.stderr


def test_an_avif_file_is_a_picture(folder):
    Image.open("a.png").save("a.avif")
    done = run("a.avif --out b.png --models models --without faces --without text --json")
    assert json.loads(done.stdout)["masked_share"] == pytest.approx(0.09, abs=0.02)


def test_two_microphones_of_opposite_polarity_do_not_cancel(folder):
    tone = (8000 * np.sin(np.arange(16_000) / 10)).astype(np.int16)
    with wave.open("opposed.wav", "wb") as file:
        file.setparams((2, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.column_stack([tone, -tone]).tobytes())
    assert read_audio(folder / "opposed.wav") == pytest.approx(tone / 2**15, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.mp4 --out a.mp4", "a.mp4: already exists"),
        ("a.wav --out notes.txt", "notes.txt: already exists"),
        ("a.mp4 --out b.png", "end the name in .mp4"),
        ("a.png --out b.txt", "end the name in .png"),
        ("a.wav --out b.wav", "audio leaves only as text"),
        ("a.mp4 --out b.txt", "no audio track"),
        ("notes.txt --out b.txt", "notes.txt: not a whole video, picture or recording"),
        ("a.mp4 --out b.mp4 --strict", "applies to speech and text"),
        ("a.mp4 --out b.mp4 --models nowhere", "covey models fetch"),
        ("a.mp4 --out b.mp4 --models models", "yunet/model.onnx: missing.*--without faces"),
        ("a.png --out b.png --models models", "faces would stay visible"),
        ("a.png --out b.png --models models --require people", "faces would stay visible"),
        ("a.png --out b.png --models models --without faces", "text would stay visible"),
        ("a.png --out b.png --models models --without people", "cannot be left out"),
        ("a.png --out b.png --models models --without txt", "txt: no such layer"),
        ("a.png --out b.png --without text --require text", "both required and left out"),
        ("a.wav --out b.txt --without text", "apply to video and pictures"),
        ("a.wav --out b.txt --models models", "covey models fetch"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(folder, arguments, message):
    before = {path: path.is_file() and path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match=message):
        run(arguments)
    assert {path: path.is_file() and path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("arguments", ["", "a.mp4", "--text a.mp4", "--text --json"])
def test_bad_usage_has_status_2(arguments):
    assert run(arguments).exit_code == 2


def test_text_comes_out_line_for_line():
    lines = run("--text --strict", "go to the kitchen\r\n\nask Zbigniew on 555 0123").stdout
    first, empty, last, end = lines.split("\n")
    assert (first, empty, end) == ("go to the kitchen", "", "")
    assert "Zbigniew" not in last
    assert "0123" not in last


@pytest.mark.parametrize("line", ["José".encode("latin-1"), "Ann".encode("utf-16-le")])
def test_text_in_another_encoding_is_refused(line):
    with pytest.raises(InputError, match="line 2: not UTF-8"):
        run("--text --strict", b"stop\n" + line)


def test_text_is_not_scrubbed_with_fewer_layers_when_a_model_is_missing(folder):
    with pytest.raises(InputError, match="covey models fetch"):
        run("--text --models models", "ask zbigniew")


@pytest.mark.real_data
def test_speech_leaves_as_text_without_the_name(data, tmp_path):
    (recording,) = (data / "speech").rglob("*0870.wav")
    done = covey("redact", recording, "--out", tmp_path / "said.txt", "--json")
    assert json.loads(done.stdout)["layers"][0] == "speech"
    said = (tmp_path / "said.txt").read_text().lower()
    assert "consider how much" in said
    assert "john" not in said
    assert "dashwood" not in said


@pytest.mark.real_data
def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks", "redaction", "--quick"]
    result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert result["ratio"] == pytest.approx(result["ours"] / result["peer"])
    assert "people" in result["layers"]
