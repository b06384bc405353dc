"""Make a fleet directory, with its first policy in production."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from covey.core.errors import InputError
from covey.core.model.onnx_file import to_onnx, with_action_range
from covey.core.onnx_import import for_contract, own_contract, stated_contract
from covey.core.policy.contract import PolicyContract
from covey.core.policy.spec import Policy
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.address import split
from covey.core.system.clock import Clock, SystemClock
from covey.core.system.files import check, claim_folder, write_atomically
from covey.core.system.progress import Progress, silent
from covey.core.values import sha256
from covey.server import releases, rollout
from covey.server.fleet import Fleet
from covey.server.public import datasets, lineage, ranges
from covey.server.public.datasets import NewDataset
from covey.server.settings import ADDRESS, FleetSettings
from covey.server.settings.console import Console
from covey.server.signing import ceremony
from covey.server.signing.keys import Keyring
from covey.simulation.described.packing import files_of
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.loading import load_robot
from covey.simulation.robot import RobotKind
from covey.simulation.training.teaching import base_policy

SIMULATED = "simulated"


def init(
    path: Path,
    *,
    address: str = ADDRESS,
    policy: Path | bytes | Policy | None = None,
    simulated_as: str | None = None,
    hardware: Sequence[str] = (),
    database: str | None = None,
    store: str | None = None,
    passphrase: str | None = None,
    validation: ValidationSettings | None = None,
    files: Mapping[Path, bytes] = {},
    dataset: NewDataset | None = None,
    progress: Progress = silent,
) -> Fleet:
    """Make a fleet directory in a new or empty folder, and put its first policy in production.

    Robots will dial `address`. `database` and `store` are URLs of PostgreSQL and S3, in place of
    local files, and `passphrase` encrypts the signing keys. `policy` is an ONNX file, as exported
    or with a contract. The fleet holds a `dataset` from `public.datasets.prepare`, and its policy
    counts as fitted to that. With no `policy`, one is fitted to the dataset; with neither, it is
    that of the robot `simulated_as`, by default the quadruped. `files` are written into the
    directory. Raises `InputError` if these do not agree.

        fleet = init(Path("my-fleet"), address="fleet.example.com:8470")
    """
    claim_folder(path, create=False)
    if policy is None and dataset is None:
        simulated_as = simulated_as or "quadruped"
    robot = load_robot(simulated_as) if simulated_as else None
    if dataset and dataset.test:
        raise InputError("a first policy cannot rest on a test set; add that afterwards")
    if dataset and robot and (fields_differing := dataset.contract.differences(robot.contract)):
        raise InputError(
            f"{dataset.source}: it was read for another contract than that of the simulated "
            f"{simulated_as} (they differ in {', '.join(fields_differing)})"
        )
    contract = robot.contract if robot else None
    if policy is None and dataset:
        from covey.strategies.first_policy import fit_first_policy

        policy = fit_first_policy(dataset.contract, list(dataset.episodes.values()))
    elif policy is None:
        assert robot
        policy = base_policy(robot)
        stated = stated_contract(read_policy(policy), policy)
        if stated and not stated.differences(robot.contract):
            contract = stated  # adding gains to it would shut out robots with Covey 0.1.0
    onnx = first_release(policy, contract, dataset)
    if simulated_as and robot:
        simulated_as, copied = simulator_files(simulated_as, robot)
        files = {**files, **copied}
    fields = {
        "name": re.sub(r"[^A-Za-z0-9]+", "-", path.absolute().name).strip("-")[:64] or "fleet",
        "simulated_as": simulated_as,
        "hardware": hardware or [PolicyRuntime(onnx).header.contract.hardware],
        "address": address,
        "database": database,
        "store": store,
        "validation": validation or ValidationSettings(),
    }
    settings = check(FleetSettings, fields, "the options")
    port = split(address)[1]
    monitor, console = (f"127.0.0.1:{(port + offset) % 65_535 + 1}" for offset in (0, 1))
    settings = settings.model_copy(update={"monitor": monitor, "console": Console(listen=console)})
    fleet = create_fleet(path, settings, onnx, SystemClock(), passphrase, dataset, progress)
    for name, data in files.items():
        write_atomically(path / name, data)
    return fleet


def simulator_files(name: str, robot: RobotKind) -> tuple[str, dict[Path, bytes]]:
    """What a fleet calls its simulated robot, and the copy of its folder that the fleet keeps."""
    files = {Path(SIMULATED, file): data for file, data in files_of(robot).items()}
    return f"./{SIMULATED}" if files else name, files


def create_fleet(
    path: Path,
    settings: FleetSettings,
    onnx: bytes,
    clock: Clock,
    passphrase: str | None = None,
    dataset: NewDataset | None = None,
    progress: Progress = silent,
) -> Fleet:
    """Make a fleet from finished settings and a finished policy, which becomes release 1.

    `passphrase` protects the root and release keys. `dataset` is what the policy was fitted to.
    """
    fleet = Fleet.create(path, settings, PolicyRuntime(onnx).header.contract, clock)
    ceremony.begin(fleet, passphrase)
    if dataset:
        datasets.store(fleet, dataset, progress)
        with fleet.transaction() as ledger:
            lineage.record_use(ledger, sha256(onnx), dataset.ids, "fitted")
    keys = Keyring.of(path, lambda _: passphrase)
    rollout.start(fleet, releases.create(fleet, onnx, None, keys=keys).version)
    return fleet


def first_release(
    policy: Path | bytes | Policy, contract: PolicyContract | None, dataset: NewDataset | None
) -> bytes:
    """The file that a new fleet will run, with the action range of the dataset.

    Without a `contract` it gets the dataset's, or else keeps its own.
    """
    name: object = "the policy"
    if isinstance(policy, Path):
        name, policy = policy, read_policy(policy)
    onnx = to_onnx(policy) if isinstance(policy, Policy) else policy
    contract = contract or (dataset.contract if dataset else own_contract(onnx, name))
    onnx = for_contract(contract, onnx, name)
    if dataset is None:
        return onnx
    return with_action_range(onnx, ranges.action_range(contract, list(dataset.episodes.values())))
