"""The commands for robots, users, releases and simulation, through a server."""

import json
from dataclasses import replace

from covey.core.model.onnx_file import from_onnx
from covey.core.protocol.consent import Purpose
from covey.core.protocol.token import Token
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import refinement, runs
from covey.server.access import credentials, users
from covey.server.access.roles import Role, Scope, scopes_of
from covey.server.alerts import notifications
from covey.server.clips import inventory
from covey.server.fleet import staff
from covey.server.public import datasets
from covey.server.robots.selection import EVERYONE
from covey.server.signing import ceremony
from covey.server.signing.keys import OFFLINE_KEYS, Keyring
from covey.server.storage.tables.validations import validations
from covey.simulation.robot import BASE_FILE
from tests import support
from tests.server.console.test_remote import covey, reach  # noqa: F401
from tests.simulation.replay.test_replay import fall  # noqa: F401
from tests.support import episode, toy_policy

# ruff: noqa: F811


def same_both_ways(covey, fleet, lines):
    for line, status in lines.items():
        for command in line, f"{line} --json":
            remote = covey(command)
            assert remote == covey(command, "--fleet", fleet.path) and remote[0] == status, command


def test_an_operator_looks_after_robots_users_and_alerts(embedded, covey, reach, tmp_path):
    fleet, (stolen, old, sold) = embedded.fleet, embedded.add_robots(3)
    (sheet := tmp_path / "robots.csv").write_text("robot,subject,hardware\ndog,ann,toy\n")
    (faulty := tmp_path / "faulty.csv").write_text("robot,subject,hardware\ndog,,toy\n")
    with fleet.transaction() as ledger:
        notifications.queue(fleet, ledger.connection, "drill", "the disk is nearly full")

    def result(line):
        return json.loads(covey(f"{line} --json")[1])

    with reach(fleet, *scopes_of([Role.OPERATOR])):
        token = covey("fleet invite cat --subject ann --hardware toy")[1]
        assert Token.read(token.strip()).robot == "cat"
        assert result("fleet uninvite cat") == {"robot": "cat", "withdrawn": True}
        assert covey("fleet import", sheet)[1].startswith("robot,token,expires\ndog,covey1.")
        assert "faulty.csv line 2" in covey("fleet import", faulty)[2]
        assert result(f"fleet isolate {sold.name}") == {"robot": sold.name, "isolated": True}
        assert "back in the fleet" in covey("fleet isolate --lift", sold.name)[1]
        assert result(f"fleet move {sold.name} --subject buyer")["subjects"] == ["buyer"]
        assert "is revoked. It is wiped" in covey("fleet revoke", stolen.name)[1]
        assert result(f"fleet retire {old.name}")["state"] == "retired"
        assert "invite it with --again" in covey("fleet invite", old.name)[2]

        assert "/sign-in/link?secret=" in covey("user add Ann --role officer")[1]
        assert covey("user roles ann --role engineer --role officer")[1].endswith(", officer\n")
        assert result("user link ann")["name"] == "ann"
        token = result("user token ann --scope training:read")["token"]
        assert credentials.bearer(fleet, "token", token).scopes == {Scope.TRAINING_READ}
        assert "engineer, officer" in covey("user list")[1]
        lines = {"fleet list": 0, "fleet list --state retired": 0, "user list": 0, "alerts": 0}
        lines |= {"user token ann --scope users:write": 1, "fleet retire nobody": 2}
        same_both_ways(covey, fleet, lines)
        assert result("user remove ann") == {"removed": "ann"}
        assert result("alerts --limit 1")["alerts"][0]["kind"] == "drill"
        assert "no token may read" in covey("alerts --secret")[2]
    with fleet.reading() as connection:
        (holder,) = users.listed(connection)
        assert "user.acted" in [
            kind for _, kind, _ in fleet.ledger(connection).about(staff(holder.name))
        ]


def test_a_token_carries_signatures_and_makes_none(embedded, covey, reach, tmp_path):
    fleet, change, release = embedded.fleet, tmp_path / "change.json", tmp_path / "1.release"
    ceremony.renew(fleet, ring=Keyring())
    with reach(fleet, Scope.TRAINING_READ, Scope.ROLLOUT_WRITE):
        same_both_ways(covey, fleet, {"release keys": 0})
        root = json.loads(covey("release export 1 --json --out", release)[1])["root"]
        assert covey("release verify --root", root, release)[0] == 0
        assert "training:write" in covey("release export 1 --with-key --out", tmp_path / "key")[2]
        assert covey("release draft --out", change)[0] == 0
        assert json.loads(covey("release submit --json", change)[1])["missing"]
        keys = fleet.path / OFFLINE_KEYS
        assert covey("release sign --root", root, "--keys", keys, change)[0] == 0
        assert json.loads(covey("release submit --json", change)[1])["missing"] == []
        for line in "create 1 --draft", "revoke 1 --reason x --draft", "renew", "discard":
            status, _, errors = covey(f"release {line} --server", fleet.settings.console.origin)
            assert status == 2 and "cannot use a server" in errors


def test_an_engineer_uses_public_datasets_without_seeing_whose_they_are(
    embedded, covey, reach, tmp_path
):
    fleet, policy = embedded.fleet, tmp_path / "policy.onnx"
    datasets.add(fleet, [episode(seed) for seed in range(2)], name="demos", subjects=["ada"])
    with reach(fleet):
        assert "demos" in (listed := covey("public list")[1]) and "ada" not in listed
        fitted = json.loads(covey("public refit --json --out", policy)[1])
        assert (fitted["file"], fitted["policy_sha256"]) == (
            str(policy),
            sha256(policy.read_bytes()),
        )
        status, out, errors = covey("validate --json --out", tmp_path / "dossier", policy)
        assert (status, json.loads(out)["basis"]) == (1, "fleet"), errors
        assert (tmp_path / "dossier/dossier.html").exists()
        for option in "--scenarios", "--python":
            assert f"leave out {option}" in covey("validate", policy, option, tmp_path)[2]
        assert "subjects:write" in covey("public remove demos")[2]
    with fleet.reading() as connection:
        assert connection.execute(validations.select()).one().id == 1
    with reach(fleet, *Scope):
        same_both_ways(covey, fleet, {"public list": 0, "validate 9": 2, "refine": 2})
        assert covey("public remove demos")[1] == "Removed demos. Episodes: 2.\n"


def test_a_refined_policy_comes_back(embedded, covey, reach, tmp_path, monkeypatch):
    def refine(fleet, settings, **_):
        """Records a run as refinement does, without the minutes of training."""
        row = {"created": fleet.clock.now(), "kind": "refinement", "scheduled": False, "parent": 1}
        row |= {"state": runs.RunState.STOPPED, "note": "", "selection": EVERYONE.model_dump()}
        row["settings"] = settings.model_dump()
        number = refinement._record(fleet, row, toy_policy(), from_onnx(toy_policy(3)), [])
        return refinement.Refined(runs.find(fleet, number), 0, 0)

    monkeypatch.setattr(refinement, "refine", refine)
    with reach(embedded.fleet):
        out = covey("refine --iterations 7 --no-validate --json --out", tmp_path / "new.onnx")[1]
        assert "With ancestors" in covey("refine --no-validate --since 2030-01-01")[1]
    run = json.loads(out)
    assert (run["settings"]["iterations"], run["validation"]) == (7, None)
    assert run["lineage"]["policies"][0] == sha256((tmp_path / "new.onnx").read_bytes())


def test_a_clip_is_replayed_in_the_name_of_the_tokens_holder(
    quadruped, fall, covey, reach, tmp_path, monkeypatch
):
    policy = quadruped.policies / BASE_FILE
    monkeypatch.setattr(support, "toy_policy", policy.read_bytes)
    with scratch_writes():
        world = support.World(tmp_path / "fleet", simulated_as="quadruped")
        robot = world.add_robot(*Purpose)
    brief = replace(
        fall,
        header=fall.header.model_copy(update={"event_row": 9}),
        channels={name: values[:10] for name, values in fall.channels.items()},
    )
    staged = inventory.staged(world.fleet, robot.name, data := brief.to_bytes())
    with staged as new, world.fleet.transaction() as ledger:
        inventory.store(world.fleet, ledger, robot.name, new, brief.header)
    with reach(world.fleet, Scope.CLIPS_VIEW):
        line = f"replay {sha256(data)[:12]}"
        assert "taken to be flat" in covey(line, "--out", tmp_path / "report.html")[1]
        assert "training:write" in covey(line, "--policy", policy)[2]
    assert "<svg" in (tmp_path / "report.html").read_text()
    with world.fleet.transaction() as ledger:
        (holder,) = users.listed(ledger.connection)
        entries = ledger.about(support.owner(robot))
        assert [facts["by"] for _, kind, facts in entries if kind == "clip.viewed"] == [holder.name]
