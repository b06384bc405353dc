import shutil
import threading

import pytest

from covey.core.errors import InputError
from covey.server import releases
from covey.server.service import supervisor
from covey.server.settings.console import Console
from covey.server.signing import ceremony, custody, keys, upkeep
from covey.server.signing.keys import OFFLINE_KEYS, Keyring
from tests.support import World

REAL = "fleet.example.com:8470"


@pytest.mark.parametrize(
    "settings",
    [
        {"address": REAL},
        {"listen": "0.0.0.0:8470"},
        {"address": REAL, "listen": "127.0.0.1:8470"},
        {"console": Console(url="https://covey.example.com")},
    ],
)
def test_a_server_that_others_can_reach_does_not_start_with_its_keys_inside(tmp_path, settings):
    fleet = World(tmp_path / "fleet", **settings).fleet
    (stop := threading.Event()).set()
    with pytest.raises(InputError, match="covey release move-keys"):
        supervisor.serve(fleet.path, stop)
    (fleet.path / OFFLINE_KEYS).rename(fleet.path / "safe")
    with pytest.raises(InputError, match=r"safe/release\.key"):
        upkeep.check(fleet)


def test_the_keys_leave_under_a_passphrase_and_still_sign(embedded, tmp_path):
    fleet, safe = embedded.fleet, tmp_path / "stick" / "keys"
    custody.require_outside(fleet)  # a trial on loopback
    fleet.settings = fleet.settings.model_copy(update={"address": REAL})
    releases.delegate(fleet)
    with pytest.raises(InputError, match="needs a passphrase"):
        custody.move(fleet, safe, lambda: None)
    with pytest.raises(InputError, match="lies in the fleet directory"):
        custody.move(fleet, fleet.path / "safe", lambda: "secret")
    keys.generate(tmp_path / "taken" / "root.key", None)
    with pytest.raises(InputError, match="is not that key"):
        custody.move(fleet, tmp_path / "taken", lambda: "secret")
    assert len(custody.inside(fleet)) == 2

    shutil.copytree(fleet.path / OFFLINE_KEYS, safe)  # an earlier copy, with no passphrase
    moved = custody.move(fleet, safe, lambda: "secret")
    assert moved == [safe / "release.key", safe / "root.key"]
    assert all(map(keys.is_protected, moved)) and not (fleet.path / OFFLINE_KEYS).exists()
    custody.require_outside(fleet)
    assert upkeep.status(fleet).delegated
    assert not ceremony.renew(
        fleet, root=True, ring=Keyring(safe, passphrase=lambda _: "secret")
    ).missing
