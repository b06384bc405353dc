import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from covey.cli.main import main
from covey.client.settings.floor import Floor
from covey.core.errors import InputError
from covey.core.protocol import tls
from covey.core.values import sha256
from covey.lab import in_process
from covey.server import candidates, dossiers, runs
from covey.server.access import credentials
from covey.server.access.roles import Role, Scope, scopes_of
from covey.server.api import paging
from covey.server.api.remote import RemoteApi
from covey.server.clips import data_engine
from covey.server.clips.curation import datasets
from tests.live import free_ports
from tests.releasing import verdict
from tests.server.clips.test_curation import send
from tests.server.console.support import user_with
from tests.server.console.test_learning import listening
from tests.server.dossiers.test_dossiers import walkers  # noqa: F401
from tests.server.rollout.test_rollout import field, original  # noqa: F401
from tests.server.runs.test_runs import busy
from tests.simulation import policies
from tests.support import clip_at, episode, toy_policy

# ruff: noqa: F811


@pytest.fixture
def covey(monkeypatch, capsys):
    """Gives the exit status, the output and the errors."""

    def covey(line, *more):
        monkeypatch.setattr("sys.argv", ["covey", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return covey


@pytest.fixture
def reach(monkeypatch):
    @contextmanager
    def reach(fleet, *scopes, **console):
        user = user_with(fleet, *Role)
        scopes = scopes or (Scope.TRAINING_READ, Scope.TRAINING_WRITE, Scope.ROLLOUT_WRITE)
        monkeypatch.setenv("COVEY_TOKEN", credentials.create_token(fleet, user, "test", scopes))
        monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: fleet.clock)
        monkeypatch.delenv("COVEY_FLEET", raising=False)
        with listening(fleet, **console):
            monkeypatch.setenv("COVEY_SERVER", fleet.settings.console.origin)
            yield

    return reach


def test_commands_say_the_same_through_a_server_as_beside_it(
    field, covey, reach, tmp_path, monkeypatch
):
    fleet, run = field.fleet, tmp_path / "run.toml"
    robots = busy(field.world, 2, floor=Floor(modes=("none",)))
    for seed in range(3):
        send(
            field.world, robots[0], clip_at(episode(seed, fall_at=30, started=fleet.clock.now()), 3)
        )
    data_engine.fit_new_clips(fleet)
    datasets.build(fleet, "falls")
    dossiers.keep(fleet, toy_policy(5), verdict(toy_policy(5)))
    run.write_text("rounds = 2\nepisodes = 4\nprivacy = false")
    (secure := tmp_path / "secure.toml").write_text("rounds = 2")
    field.release()
    monkeypatch.setattr(paging, "LARGEST_PAGE", 2)
    with reach(fleet, *scopes_of([Role.ENGINEER]), Scope.SUBJECTS_READ):
        assert covey("train start", run)[1].startswith("Run 1 is queued")
        assert covey("train stop 1")[1] == "Run 1 is stopped\n"
        assert (
            json.loads(covey("train resume 1 --json")[1]).items()
            >= runs.find(fleet, 1).summary().items()
        )
        policy, _ = in_process.train(fleet, robots, runs.find(fleet, 1))
        candidates.validate(fleet, 1)
        assert covey("train show 1 --wait --out", tmp_path / "policy.onnx")[0] == 0
        assert (tmp_path / "policy.onnx").read_bytes() == policy
        assert len(json.loads(covey("clips list --offset 1 --json")[1])["clips"]) == 2
        assert covey("rollout start 2 --dry-run --site a") == covey(
            "rollout start 2 --dry-run --site a --fleet", fleet.path
        )
        assert covey("rollout start 2 --anyway")[1].startswith("Release 2 is in canary")
        assert covey("rollout pause")[1].endswith("and paused\n")
        assert "to be resumed" in covey("rollout approve --waive missing --reason fine")[1]
        for line, status in {
            f"train start {run} --dry-run --site home": 0,
            f"train start {secure}": 1,
            f"train start {run} --site nowhere": 2,
            f"train start {run} --dry-run --without owner-8": 0,
            f"train start {run} --without owner-8 --from 1": 2,
            "train list": 0,
            "train show 1": 0,
            "train show 9": 2,
            "train resume 1": 2,
            "rollout status": 0,
            "rollout pause": 1,
            "rollout start 2": 1,
            "release list": 0,
            "clips list --tag failure --tag corrected --since 2030-01-01 --limit 2": 0,
            "clips list --tag none": 2,
            "dataset list": 0,
            "dossier list --before 5": 0,
            f"dossier export 1 --out {tmp_path / 'none'}": 2,
        }.items():
            for command in line, f"{line} --json":
                there = covey(command)
                assert there == covey(command, "--fleet", fleet.path) and there[0] == status, (
                    command
                )
        assert covey("rollout resume")[0] == covey("rollout rollback")[0] == 0
        assert field.on(2) == []
        again = json.loads(covey("train start --json --without owner-8", run)[1])
        assert again["left_out"] == again["without"]["left_out"] == ["robot-8"]


@pytest.mark.full_size
def test_a_remote_dossier_has_its_clips_only_with_that_scope(
    walkers, quadruped, covey, reach, tmp_path
):
    record = dossiers.validate(walkers.fleet, policies.teleoperator(quadruped), episodes=2)
    with reach(walkers.fleet, Scope.TRAINING_READ):
        assert "may not view clips" in covey("dossier export 1 --out", tmp_path / "rest")[2]
    assert json.loads((tmp_path / "rest/dossier.json").read_bytes())["from_clips"] is None
    with reach(walkers.fleet, Scope.TRAINING_READ, Scope.CLIPS_VIEW):
        assert covey("dossier export 1 --out", tmp_path / "whole")[::2] == (0, "")
    salt, stored = (
        (tmp_path / f"whole/dossier.{suffix}").read_bytes() for suffix in ("salt", "json")
    )
    assert sha256(salt + stored) == record.validation.commitment


def test_a_private_authority_is_trusted_only_when_named(embedded, covey, reach, monkeypatch):
    key, now = tls.private_key(secret := tls.new_secret()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=private"), timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    signed = draft.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = embedded.fleet.path / "console.pem"
    pem.write_bytes(signed.public_bytes(serialization.Encoding.PEM) + tls.private_pem(secret))
    with reach(embedded.fleet, Scope.TRAINING_READ, certificate=Path(pem.name)):

        def fault(line, **variables):
            with monkeypatch.context() as patch:
                for variable, value in variables.items():
                    patch.setenv(variable, str(value))
                status, out, errors = covey(line)
            assert (status, out) == (2, "")
            return errors

        assert "set COVEY_CA" in fault("release list")
        assert "no certificates" in fault("release list", COVEY_CA=pem.with_name("fleet.toml"))
        monkeypatch.setenv("COVEY_CA", str(pem))
        assert "signed" in covey("release list")[1]
        assert "permission rollout:write" in fault("rollout pause")
        assert "does not accept" in fault("release list", COVEY_TOKEN="covey_old")
        assert "set COVEY_TOKEN" in fault("release list", COVEY_TOKEN="")
        assert "choose --fleet or --server" in fault("release list", COVEY_FLEET=pem.parent)
        assert "no answer" in fault(f"release list --server http://127.0.0.1:{free_ports(1)[0]}")


@pytest.mark.parametrize(
    "url",
    [
        "http://covey.example",
        "covey.example",
        "https://a:b@covey.example",
        "https://x:y",
        "http://[",
    ],
)
def test_an_address_that_is_not_private_or_not_plain_is_refused_before_any_request(url):
    with pytest.raises(InputError, match="https"):
        RemoteApi(url, "token")
