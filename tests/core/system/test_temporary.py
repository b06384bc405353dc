import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from covey.core.system import files, temporary

COMMAND = """
import sys, time, typer
from pathlib import Path
from covey.cli import main
from covey.core.system.temporary import temporary_folder

main.app = typer.Typer()

@main.app.command()
def wait(parent: Path, linked_from: Path):
    with temporary_folder(parent, linked_from=linked_from) as folder:
        (folder / "export").write_text("personal")
        print(flush=True)
        time.sleep(60)

main.main()
"""


@contextmanager
def waiting_command(tmp_path):
    for name in "out", "vault":
        (tmp_path / name).mkdir()
    line = [sys.executable, "-c", COMMAND, tmp_path / "out", tmp_path / "vault"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as command:
        try:
            command.stdout.readline()
            yield command
        finally:
            command.kill()


def test_sigterm_leaves_nothing(tmp_path):
    with waiting_command(tmp_path) as command:
        command.terminate()
        assert command.wait() == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("where", ["out", "vault"])
def test_a_later_write_clears_what_was_killed_and_nothing_else(tmp_path, where):
    with waiting_command(tmp_path):
        (theirs := tmp_path / "out" / ".partial-download").write_text("the user's")
        temporary.clear_strays(tmp_path / where)
        assert len(list(tmp_path.glob("out/*/export"))) == 1  # its maker is alive
    with files.atomic_file(new := tmp_path / where / "new"):
        pass
    assert {*tmp_path.glob("out/*"), *tmp_path.glob(f"{where}/*")} == {theirs, new}
