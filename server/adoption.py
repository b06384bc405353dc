"""Found a fleet on a policy that its robots already run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from covey.core.errors import InputError, prefixed
from covey.core.importing.lerobot.demonstrations import cameras_for
from covey.core.importing.lerobot.reader import read_dataset, read_info
from covey.core.onnx_import import export_warnings, own_contract, stated_contract
from covey.core.policy.contract import Camera, PolicyContract
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import claim_folder, read_toml
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, sha256
from covey.server import founding
from covey.server.fleet import Fleet
from covey.server.public import datasets
from covey.server.runs import public_data
from covey.server.settings import ADDRESS
from covey.simulation.evidence.baseline import baseline, passable_settings
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.loading import load_robot
from covey.simulation.training.imitation import public_observations

SCENARIOS = Path("scenarios")


@dataclass(frozen=True)
class Adoption:
    fleet: Fleet
    policy_sha256: str
    baseline: dict[str, float]  # the policy's success in each scenario; empty with no simulator
    public_observations: int
    public_episodes: int = 0
    warnings: tuple[str, ...] = ()  # about the dataset, the baseline and the number of episodes


def adopt(
    file: Path,
    path: Path,
    *,
    simulated_as: str | None = None,
    contract: Path | None = None,
    dataset: Path | None = None,
    dataset_episodes: str | None = None,
    subjects: Sequence[str] = (),
    episodes: int | None = None,
    seed: int = 0,
    address: str = ADDRESS,
    hardware: Sequence[str] = (),
    database: str | None = None,
    store: str | None = None,
    passphrase: str | None = None,
    progress: Progress = silent,
) -> Adoption:
    """Make a fleet directory at `path`, whose first release is the policy in the ONNX `file`.

    The file may be as another tool exported it. Its contract comes from the robot `simulated_as`,
    the file `contract`, or else the dataset. `episodes` is for each scenario, now and in later
    validations, which however get no fewer than the gates need. `dataset` is the LeRobot folder
    that the policy was fitted to, which the fleet then holds as public; `dataset_episodes` is a
    list such as "0-4,9", and `subjects` are the people who demonstrated. The rest is as for `init`.
    Raises `InputError` if the policy does not fit, and `RefusedError` if it fails in simulation.

        fleet = adopt(Path("policy.onnx"), Path("my-fleet"), simulated_as="robots/go1").fleet
    """
    if not dataset and (subjects or dataset_episodes is not None):
        raise InputError("--subject and --dataset-episodes go with --dataset")
    if simulated_as and contract:
        raise InputError("a simulated robot has its own contract; leave out --contract")
    if episodes and not simulated_as:
        raise InputError("--episodes goes with --simulated-as")
    claim_folder(path, create=False)
    robot = load_robot(simulated_as) if simulated_as else None
    wanted = robot.contract if robot else None
    if contract:
        wanted = read_toml(PolicyContract, contract)
    demonstrations, warnings = None, list[str]()
    if dataset:
        known = wanted or _contract_for(file, dataset)
        demonstrations = datasets.prepare(
            dataset, known, episodes=dataset_episodes, subjects=subjects
        )
        wanted = demonstrations.contract
        warnings += demonstrations.warnings
    onnx = founding.first_release(file, wanted, demonstrations)
    warnings += export_warnings(onnx)
    files, success, public = {}, dict[str, float](), list[Array]()
    validation = ValidationSettings()
    if robot:
        episodes = episodes or validation.episodes
        validation = passable_settings(episodes).model_copy(update={"scenarios": (SCENARIOS,)})
        with prefixed(file):
            measured = baseline(robot, PolicyRuntime(onnx), episodes, seed, progress)
            public = public_observations(robot, onnx)
        success = measured.success
        files[SCENARIOS / "baseline.toml"] = measured.scenarios.to_toml()
        files[public_data.FILE] = public_data.to_bytes(public)
        if measured.left_out:
            warnings.append(
                f"the policy failed at the smallest change of {', '.join(measured.left_out)}, so "
                f"the baseline has no scenario for that; you can add one in {path / SCENARIOS}"
            )
        if validation.episodes > episodes:
            warnings.append(
                f"with {episodes} episodes the gates could never pass, so validations will run "
                f"{validation.episodes} in each scenario; see validation.episodes in fleet.toml"
            )
    fleet = founding.init(
        path,
        address=address,
        policy=onnx,
        simulated_as=simulated_as,
        hardware=hardware,
        database=database,
        store=store,
        passphrase=passphrase,
        validation=validation,
        files=files,
        dataset=demonstrations,
        progress=progress,
    )
    ids = demonstrations.ids if demonstrations else []
    return Adoption(fleet, sha256(onnx), success, sum(map(len, public)), len(ids), tuple(warnings))


def _contract_for(file: Path, dataset: Path) -> PolicyContract | None:
    """The policy's own, or the dataset's with the cameras that an export takes. Else None."""
    policy, taken = read_policy(file), list[Camera]()
    if stated := stated_contract(policy, file):
        return stated
    with suppress(InputError):  # the dataset's contract may settle what the graph leaves open
        taken += own_contract(policy, file).cameras
    if not taken:
        return None
    contract, recorded = read_dataset(dataset).contract, read_info(dataset).cameras
    with prefixed(dataset):
        return contract.model_copy(update={"cameras": tuple(cameras_for(taken, recorded))})
