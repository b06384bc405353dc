"""The default mode, with the real name model."""

import shutil
import subprocess
import sys
import time

import pytest
from hypothesis import given

from benchmarks import sentences
from covey.core.errors import InputError
from covey.core.values import sha256
from covey.privacy.redaction import models, text
from tests.privacy.redaction.text_samples import COMMANDS, LINES, WORST_CASES

pytestmark = pytest.mark.real_data


@pytest.fixture(scope="module")
def scrubber():
    return text.Scrubber()


@pytest.fixture(scope="module")
def held_out(data):
    return [sentence for sentence in sentences.load(data) if sentence.held_out]


def shares(scrubber, chosen, form):
    counts = sentences.tally(sentences.judge(scrubber, sentence, form) for sentence in chosen)
    return {key: gone / total for key, (gone, total) in counts.items()}


@pytest.mark.parametrize(
    ("form", "names", "contacts"),
    [("written", 0.90, 0.98), ("lower", 0.85, 0.95), ("spoken", 0.85, 0.95)],
)
def test_held_out_names_and_contacts_go_and_other_words_stay(
    scrubber, held_out, form, names, contacts
):
    gone = shares(scrubber, held_out, form)
    assert gone["names"] >= names
    assert gone["contacts"] >= contacts
    assert gone["harmless"] <= 0.15


@pytest.mark.parametrize("form", sentences.FORMS)
def test_strict_mode_removes_99_percent_of_all_held_out_spans(held_out, form):
    assert shares(text.Scrubber(strict=True), held_out, form)["all"] >= 0.99


def test_everyday_commands_survive(scrubber):
    assert [scrubber.scrub(command) for command in COMMANDS] == COMMANDS


def test_the_model_tells_a_name_from_the_same_ordinary_word(scrubber):
    assert scrubber.scrub("yesterday bill young told us") == "yesterday [removed] told us"
    assert scrubber.scrub("the young man paid the bill") == "the young man paid the bill"


@pytest.mark.parametrize("filler", [470, 495, 590, 2990])
def test_the_model_reads_a_long_line_to_its_end(scrubber, filler):
    start = ("it is wet. " * 300)[-filler:]
    left = scrubber.scrub(start + "yesterday bill young told us")
    assert left.endswith("yesterday [removed] told us")


def test_the_model_reads_past_its_limit_of_tokens(scrubber):
    assert scrubber.scrub("," * 560 + " yesterday bill young told us").endswith("[removed] told us")


@given(LINES)
def test_any_text_keeps_its_lines_and_loses_a_name_after_it(scrubber, line):
    left = scrubber.scrub(line := f"{line} ask Ngozi.")
    assert len(left.splitlines()) == len(line.splitlines())
    assert "Ngozi" not in left
    left.encode()


@pytest.mark.parametrize("piece", WORST_CASES)
def test_repetitive_text_does_not_blow_up(scrubber, piece):
    began_s = time.process_time()
    scrubber.scrub(piece * (600 // len(piece)))  # Presidio never gets more at once
    assert time.process_time() - began_s < 5


def test_the_scrubber_names_the_files_that_it_runs(scrubber):
    folder = models.models_folder()
    assert scrubber.models == {
        model.name: sha256((folder / model.name / model.main).read_bytes()) for model in text.MODELS
    }


def test_a_damaged_model_is_named(tmp_path):
    for model in text.MODELS:
        skipped = shutil.ignore_patterns("*.onnx")
        shutil.copytree(models.models_folder() / model.name, tmp_path / model.name, ignore=skipped)
    (tmp_path / text.NAMES.name / text.NAMES.main).write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"bert-base-ner-uncased: damaged"):
        text.Scrubber(tmp_path)


def test_no_socket_is_opened_from_import_to_transcript(data):
    script = """
import pathlib, sys
opened = []
def refuse(event, arguments):
    # urllib3 binds a socket to loopback on import, to learn whether IPv6 works.
    if event.startswith("socket.") and sys._getframe(1).f_code.co_name != "_has_ipv6":
        if sys._getframe(2).f_code.co_name != "_has_ipv6":
            opened.append(event)
            raise PermissionError(event)
sys.addaudithook(refuse)
from covey.privacy.redaction import speech, text
(said,) = speech.Transcriber().transcribe(speech.read_audio(pathlib.Path(sys.argv[1])))
print(text.Scrubber().scrub(said.text + " Write to ann@example.com"), opened)
"""
    clip = next(data.glob("speech/**/*0880.wav"))
    printed = subprocess.check_output([sys.executable, "-c", script, clip], text=True)
    assert printed.endswith("young man. Write to [removed] []\n")
