import os

import pytest

from covey.client.settings import RobotSettings
from covey.core.errors import InputError
from covey.core.system import files


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    path = tmp_path / "budget"
    files.write_atomically(path, b"old")

    def full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        files.write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_the_file_and_its_folder_are_synced_outside_scratch_writes(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    with files.scratch_writes():
        files.write_atomically(tmp_path / "a", b"")
    assert not synced
    files.write_atomically(tmp_path / "a", b"")
    assert len(synced) == 2


def test_a_torn_line_does_not_swallow_the_next(tmp_path):
    (path := tmp_path / "log").write_bytes(b"one\ntw")
    files.append_line(path, b"three")
    assert path.read_bytes() == b"one\ntw\nthree\n"


def test_a_folder_with_anything_in_it_is_not_claimed(tmp_path):
    (tmp_path / "mine").touch()
    for taken in tmp_path, tmp_path / "mine":
        with pytest.raises(InputError, match="already in use"):
            files.claim_folder(taken)


def test_toml_from_windows_is_read(tmp_path):
    (path := tmp_path / "robot.toml").write_bytes(b'\xef\xbb\xbfname = "a"\r\nhardware = "b"\r\n')
    assert files.read_toml(RobotSettings, path).hardware == "b"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "upgrade Covey"),
        ("name = ", "not TOML"),
        ("a = " + "[" * 5000, "not TOML"),
        ('name = "../a"\nhardware = "b"', "name: use up to 64"),
        ('name = "a"\nhardware = "b"\n[floor]\nepsilon = nan', "floor.epsilon"),
        ("#" * 2**21, "larger than"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (path := tmp_path / "robot.toml").write_text(text)
    with pytest.raises(InputError, match=f"robot.toml: .*{message}"):
        files.read_toml(RobotSettings, path)


def test_a_tilde_in_any_setting_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    (path := tmp_path / "any.toml").write_text('a = "~/x"\n[b]\nc = ["~/y", "~5", "z/~/"]')
    assert files.load_toml(path) == {"a": "/home/ada/x", "b": {"c": ["/home/ada/y", "~5", "z/~/"]}}
