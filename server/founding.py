"""Make a fleet directory, with its first policy in production."""

import re
from collections.abc import Sequence
from pathlib import Path

from covey.core.address import split
from covey.core.clock import Clock, SystemClock
from covey.core.errors import InputError
from covey.core.files import check, claim_folder
from covey.core.onnx_file import read_policy, to_onnx
from covey.core.runtime import PolicyRuntime
from covey.server import releases, rollout
from covey.server.access.settings import Console
from covey.server.fleet import Fleet
from covey.server.settings import ADDRESS, Settings
from covey.server.signing import ceremony
from covey.server.signing.keys import Keyring
from covey.simulation.robot import BASE_FILE, load_robot


def init(
    path: Path,
    *,
    address: str = ADDRESS,
    policy: Path | None = None,
    simulated_as: str | None = None,
    hardware: Sequence[str] = (),
    database: str | None = None,
    store: str | None = None,
    passphrase: str | None = None,
) -> Fleet:
    """Without a policy, the fleet starts from its simulated robot's; by default the quadruped's."""
    claim_folder(path, create=False)
    if policy is None:
        simulated_as = simulated_as or "quadruped"
        onnx = (load_robot(simulated_as).policies / BASE_FILE).read_bytes()
    else:
        onnx = to_onnx(first := read_policy(policy))
        if simulated_as and load_robot(simulated_as).contract != first.contract:
            raise InputError(f"{policy}: its contract is not that of the simulated {simulated_as}")
    fields = {
        "name": re.sub(r"[^A-Za-z0-9]+", "-", path.absolute().name).strip("-")[:64] or "fleet",
        "simulated_as": simulated_as,
        "hardware": hardware or [PolicyRuntime(onnx).header.contract.hardware],
        "address": address,
        "database": database,
        "store": store,
    }
    settings = check(Settings, fields, "the options")
    monitor, console = (f"127.0.0.1:{(split(address)[1] + at) % 65_535 + 1}" for at in (0, 1))
    settings = settings.model_copy(update={"monitor": monitor, "console": Console(listen=console)})
    return found(path, settings, onnx, SystemClock(), passphrase)


def found(
    path: Path, settings: Settings, onnx: bytes, clock: Clock, passphrase: str | None = None
) -> Fleet:
    """`passphrase` protects the root and release keys."""
    fleet = Fleet.create(path, settings, PolicyRuntime(onnx).header.contract, clock)
    ceremony.begin(fleet, passphrase)
    keys = Keyring.of(path, lambda _: passphrase)
    rollout.start(fleet, releases.create(fleet, onnx, None, keys=keys).version)
    return fleet
