from pathlib import Path
from types import SimpleNamespace

from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.errors import RefusedError
from covey.server import dossiers, refinement, runs
from covey.server.robots.selection import EVERYONE


def test_the_gates_run_on_the_back_end_that_refined(embedded, monkeypatch):
    run, used = SimpleNamespace(id=1, selection=EVERYONE, left_out=None), []

    def refine(*_, backend, **__):
        used.append(backend)
        return SimpleNamespace(run=run)

    def validate(*_, backend, **__):
        used.append(backend)
        raise RefusedError("far enough")

    monkeypatch.setattr(refinement, "refine", refine)
    monkeypatch.setattr(dossiers, "validate", validate)
    monkeypatch.setattr(runs, "find", lambda *_: run)
    monkeypatch.setattr(runs, "candidate", lambda *_: b"")
    options = ["--backend", "isaaclab", "--python", "isaac/python", "--fleet", embedded.fleet.path]
    CliRunner().invoke(app, ["refine", *map(str, options)])
    assert [(one.name, Path(one.python)) for one in used] == 2 * [
        ("isaaclab", Path("isaac/python"))
    ]
