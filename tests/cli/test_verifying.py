"""No command takes a file's word for who signed it."""

import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.compliance.reports import audit
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import scratch_writes
from covey.server import releases
from covey.server.signing import ceremony
from covey.server.signing.keys import Keyring
from tests.support import World


def run(arguments):
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False).exit_code


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleets")
    with scratch_writes(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("COVEY_FLEET", raising=False)
        World(folder / "other")
        fleet = World(folder / "own").fleet
        fleet.export_ledger(folder / "ledger.jsonl")
        audit.write(fleet, folder / "pack")
        releases.export(fleet, 1, folder / "1.release")
        ceremony.renew(fleet, ring=Keyring())
        ceremony.export_draft(fleet, folder / "change.json")
        assert run("ledger prove 0 --out proof.json --fleet own") == 0
        yield


@pytest.mark.parametrize(
    "command",
    [
        "ledger verify ledger.jsonl",
        "ledger verify proof.json",
        "report verify pack",
        "release verify 1.release",
        "release sign change.json --keys own/offline-keys",
    ],
)
def test_a_file_is_checked_against_the_fleet_and_never_against_itself(fleets, command):
    with pytest.raises(InputError, match="say whose this must be"):
        run(command)
    with pytest.raises(RefusedError):
        run(f"{command} --fleet other")
    assert run(f"{command} --fleet own") == 0


def test_a_checkpoint_that_was_kept_pins_the_signer(fleets):
    assert run("report verify pack --checkpoint ledger.jsonl") == 0
    assert run("ledger checkpoint --out other.txt --fleet other") == 0
    with pytest.raises(RefusedError, match=r"other\.txt"):
        run("ledger verify ledger.jsonl --checkpoint other.txt")
