"""What is derived from an operation's declaration."""

import json
import subprocess
import sys
from typing import Annotated

import click
import typer
from typer.testing import CliRunner

from covey.cli.main import app
from covey.cli.shared.derived import add_commands
from covey.cli.shared.target import SERVER_HELP
from covey.core.errors import InputError, RefusedError, give
from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.discovery import modules, operations_of
from covey.server.api.operation import API, CliCommand, Form, operation
from covey.server.api.parameters import Argument, Option, Upload
from covey.server.console import actions
from covey.server.console import app as console
from tests.server.console.support import Site
from tests.server.console.test_remote import covey, reach  # noqa: F401

# ruff: noqa: F811


class Copying(Value):
    file: Annotated[Upload, Argument(metavar="FILE")]
    words: Annotated[tuple[str, ...], Option(flag="--word")] = ()


class Copied(Value):
    size: int


@operation(
    "POST",
    "/copy",
    Scope.TRAINING_READ,
    command=CliCommand("test copy", refusal=lambda copied: "long" if copied.size > 9 else None),
    form=Form(),
    gives_file=True,
)
def copy(caller: Caller, request: Copying) -> Copied:
    if not request.words:
        raise InputError("nothing to add", give("give {}", "words", advice="type a word"))
    with request.file.open("rb") as file:
        text = " ".join([file.read().decode(), *request.words])
    return Copied(size=caller.output("copy.txt").write_text(text))


def leaves(command, name=""):
    if not isinstance(command, click.Group):
        yield name.strip(), command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from leaves(subcommand, f"{name} {word}")


def options(command):
    return {flag: parameter for parameter in command.params for flag in parameter.opts}


def test_every_operation_has_a_scope_a_route_and_the_command_that_it_names(embedded):
    site = Site(embedded.fleet)
    routes = {
        (method, route.path)
        for route in site.app.routes
        for method in getattr(route, "methods", ())
    }
    commands = dict(leaves(typer.main.get_command(app)))
    listed = [declared for module in modules() for declared in operations_of(module)]
    assert len({(declared.method, declared.path) for declared in listed}) == len(listed) > 30
    for declared in listed:
        assert declared.scopes or declared.path in ("/me", "/alerts")
        assert declared.function.__doc__, declared.path
        assert (declared.method, API + declared.path) in routes
        assert not declared.form or ("POST", declared.form.path or declared.path) in routes
        if declared.command:
            flags = options(commands[declared.command.name])
            assert {"--fleet", "--json"} <= flags.keys() and flags["--server"].help == SERVER_HELP
    for name, command in commands.items():
        assert ("--fleet" in options(command)) == ("--server" in options(command)), name


def test_a_local_command_loads_no_web_framework():
    script = (
        "import sys, covey.cli.training.train, covey.server.api.discovery as api; api.modules(); "
        "print({'fastapi', 'covey.server.console'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_command_that_needs_keys_refuses_a_server_and_takes_no_other_fleet_for_it(
    embedded, covey, monkeypatch
):
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: embedded.clock)
    monkeypatch.setenv("COVEY_SERVER", "http://127.0.0.1:1")
    monkeypatch.chdir(embedded.fleet.path)
    for line in "release create 9", "release create 9 --fleet . --server http://127.0.0.1:1":
        status, _, errors = covey(line)
        assert status == 2 and "since it needs the offline keys" in errors
    assert "there is no run 9" in covey("release create 9 --fleet .")[2]
    monkeypatch.setenv("COVEY_FLEET", ".")
    assert "cannot use a server" in covey("release create 9")[2]


def test_holds_work_through_a_server_and_their_remedies_survive_it(embedded, covey, reach):
    embedded.add_robots(1)
    place = "hold place --ground claim --owner ann --review 2099-01-31"
    with reach(embedded.fleet, Scope.SUBJECTS_READ, Scope.SUBJECTS_WRITE):
        hold = json.loads(covey(f"{place} --robot robot-0 --until 2099-01-01 --json")[1])
        assert hold["spans"][0]["period"]["until"].startswith("2099-01-01T23:59:59")
        assert covey("hold renew --review 2099-02-28", hold["id"])[1].endswith("on 2099-02-28\n")
        for line, text in {
            place: "give --subject, --site or --robot\n",
            f"{place} --robot robot-0 --since 2030-01-01T12:00": "time zone",
            "hold release 0 --reason over": "see `covey hold list`",
            "erasure note 0 replied post --on soon": "error: --on: 'soon'",
            "hold list --search CLAIM": hold["id"],
        }.items():
            assert covey(line) == covey(line, "--fleet", embedded.fleet.path)
            assert text in "".join(covey(line)[1:])
    officer = Site(embedded.fleet).user("officer")
    typed = {"on": "robots", "name": "robot-0,", "ground": "duty", "owner": " bo ", "zone": ""}
    assert officer.submit("/holds", review="2099-01-31", **typed).json() == {"go": "/holds"}
    assert officer.submit("/holds/release", id=hold["id"], reason="over").status_code == 200
    listed = officer.get(f"{API}/holds").json()["items"]
    assert [(hold["owner"], hold["reason"]) for hold in listed] == [("bo", None), ("ann", "over")]


def test_files_go_in_and_out_of_every_front_end(embedded, reach, monkeypatch, tmp_path):
    fleet, module = embedded.fleet, sys.modules[__name__]
    monkeypatch.setattr(actions, "modules", lambda: [module])
    monkeypatch.setattr(console, "ROUTERS", (*console.ROUTERS, *actions.routers()))
    add_commands(commands := typer.Typer(), "test", module)
    (source := tmp_path / "in.txt").write_text("a")

    def run(out, *more):
        return CliRunner().invoke(commands, [str(source), "--out", str(out), "--json", *more])

    with reach(fleet):
        for name, place in ("remote", ()), ("local", ("--fleet", str(fleet.path))):
            done = run(out := tmp_path / name, "--word", "b", "--word", "c", *place)
            assert json.loads(done.stdout) == {"size": 5, "out": str(out)}
            assert out.read_text() == "a b c"
            assert str(run(tmp_path / "none", *place).exception) == "nothing to add; give --word"
            assert not (tmp_path / "none").exists()
        assert isinstance(run(tmp_path / "long", "--word", "b" * 9).exception, RefusedError)
        assert list(fleet.scratch.iterdir()) == []
        monkeypatch.setattr("covey.server.api.remote.MAX_REQUEST_BYTES", 10)
        assert "at most 10 bytes" in str(run(tmp_path / "none", "--word", "b").exception)
    engineer, files = Site(fleet).user("engineer"), {"file": ("in.txt", b"a")}
    assert engineer.submit("/copy", files, words="b\nc").text == "a b c"
    assert engineer.submit("/copy", files).json() == {"error": "nothing to add; type a word"}
    reply = engineer.post(f"{API}/copy", data={"file": str(source), "words": "b"})
    assert reply.json() == {"error": "file: send a file"}
