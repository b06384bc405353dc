import json

import pytest
import typer
from typer.testing import CliRunner

from covey.cli.logs_and_clips import logs
from covey.core.package.reader import Package
from tests.support import covey


@pytest.fixture
def log(tmp_path):
    (tmp_path / "map.toml").write_text("[channels.x]\ncolumns = ['a', 'b']\n[events]\nany = 1")
    (path := tmp_path / "log.csv").write_text("time,a,b\n0,1,2\n0,1,2\n0.1,3,4\n")
    return path


def test_import_prints_one_json_object_and_warns_beside_it(log):
    done = covey("import", log, "--map", "map.toml", "--out", "day", "--json", cwd=log.parent)
    found = json.loads(done.stdout)
    assert (done.returncode, found["channels"]) == (0, {"x": 2})
    assert found["warnings"] == ["x: left out 1 rows that repeat a time"]
    assert f"warning: {found['warnings'][0]}" in done.stderr
    assert Package(log.parent / "day").channels["x"].width == 2


def test_inspect_lists_channels_with_their_rows(log):
    (app := typer.Typer()).command()(logs.inspect)
    words = CliRunner().invoke(app, [str(log)]).stdout.split()
    assert words[-7:] == ["Format", "csv", "Channels", "a", "2", "b", "2"]


def test_bad_input_exits_with_2_and_one_message(log):
    log.write_text("time,a\n0,1\n0.1,oops\n")
    done = covey("inspect", log, "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "log.csv line 3: column a is 'oops'" in done.stderr
    assert "Traceback" not in done.stderr
