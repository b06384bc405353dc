"""A run file's [simulation] table, and how files, flags and defaults combine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from covey.core.importing.episode_table import MAX_CLASSES
from covey.core.system.files import check, load_toml
from covey.core.system.plugins import Choice
from covey.core.values import Value, optional
from covey.privacy.dp.plan import MAX_COHORT
from covey.server.training.run_file import RunFile
from covey.simulation.loading import load_robot

_OF_A_DATASET = (
    "public",
    "test_every",
    "episode_steps",
    "image_size",
    "centralised",
    "classes",
    "hidden",
    "factory",
    "map",
    "contract",
)
_OF_A_ROBOT = "robot", "test_episodes", "exploration"
_Pixels: TypeAlias = Annotated[int, Field(ge=8, le=2048)]


class Simulation(Value):
    robots: int = Field(default=28, ge=1, le=MAX_COHORT)
    seed: int | None = Field(default=None, ge=0, lt=2**32)

    dataset: Path | None = None
    map: Path | None = None  # how to import the dataset, where it is logs
    contract: Path | None = None  # how logs become observations and actions
    test_every: int = Field(default=5, ge=2)  # of a dataset's episodes
    public: NonNegativeInt = 0  # of its training episodes need no privacy, and give a first policy
    episode_steps: int | None = Field(default=None, ge=1)  # cuts a dataset's episodes to this
    image_size: _Pixels | tuple[_Pixels, _Pixels] = 96  # a square's side, or [height, width]
    centralised: bool = optional(True)  # also train the policy in one place, as a baseline
    classes: tuple[str, ...] = Field(default=(), max_length=MAX_CLASSES)  # a table's action words
    robot: str = "quadruped"  # an installed name or a folder, where there is no dataset
    test_episodes: int = Field(default=40, ge=1, le=10_000)  # at each of its sites
    exploration: float = Field(default=0.0, ge=0, le=10)  # the noise on its actions

    hidden: tuple[PositiveInt, ...] = Field(default=(64,), max_length=32)  # a new policy's layers
    policy: Path | None = None  # or an ONNX file to continue from
    factory: Choice | None = None  # or an installed module

    unequal: float = Field(default=0.0, ge=0, le=5)  # the spread of the log of robots' shares
    dropouts: float = Field(default=0.0, ge=0, lt=1)  # the chance that a message goes unanswered
    stragglers: float = Field(default=0.0, ge=0, le=1)  # the share of robots that are slow
    answer_s: float = Field(default=3.0, ge=0, le=86_400)
    straggler_s: float = Field(default=120.0, ge=0, le=86_400)  # their mean added delay
    charging_hours: float = Field(default=24.0, gt=0, le=24)
    shifts: int = Field(default=1, ge=1, le=24)  # whose charging starts at evenly spaced hours
    faulty: NonNegativeInt = 0
    fault: Literal["nan", "reversed", "garbage"] = "reversed"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.public and self.factory:
            raise ValueError("public episodes guide a perceptron, and not a factory's module")
        if self.classes and not 1 < len(self.classes) == len(set(self.classes) - {""}):
            raise ValueError("classes needs two or more words, each of them once")
        if self.policy and self.factory:
            raise ValueError("give a policy or a factory, not both")
        for name in _OF_A_ROBOT if self.dataset else _OF_A_DATASET:
            if getattr(self, name) != Simulation.model_fields[name].default:
                raise ValueError(
                    f"{name} has no effect {'with' if self.dataset else 'without'} a dataset"
                )
        if self.faulty > self.robots:
            raise ValueError(f"{self.faulty} faulty robots among {self.robots}")
        return self


class SimulatedRun(RunFile):
    simulation: Simulation = Simulation()


def read_run(path: Path | None, changes: Mapping[str, Any] = {}) -> SimulatedRun:
    """Read a run file for `simulate`, or take the defaults if `path` is None.

    `changes` holds tables that override the file's. Paths in the file are relative to its folder.
    Raises `InputError` for an unknown key or a bad value.

        run = read_run(Path("run.toml"), {"simulation": {"robots": 20}})
    """
    given = anchored(load_toml(path), path.parent) if path else {}
    return resolve(merged(given, changes), path or "the options")


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    simulation = settings.get("simulation")
    for key in "dataset", "policy", "map", "contract":
        if isinstance(simulation, dict) and isinstance(simulation.get(key), str):
            simulation[key] = folder.absolute() / Path(simulation[key]).expanduser()
    if isinstance(simulation, dict) and "/" in str(robot := simulation.get("robot")):
        simulation["robot"] = str(folder.absolute() / Path(str(robot)).expanduser())
    return settings


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge, except that another plug-in does not inherit the options of the first."""
    result = dict(under)
    for key, value in over.items():
        old = result.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            same = value.get("name", old.get("name")) == old.get("name")
            result[key] = merged(old, value) if same else value
        else:
            result[key] = value
    return result


def resolve(settings: Mapping[str, Any], source: object) -> SimulatedRun:
    simulation, defaults = settings.get("simulation"), dict[str, Any]()
    if isinstance(simulation, dict) and simulation.get("dataset"):
        defaults = _EXACT_DATASET if settings.get("privacy") is False else _PRIVATE_DATASET
        defaults = _GUIDED_DATASET if simulation.get("public") else defaults
    run = check(SimulatedRun, merged({"privacy": {"epsilon": 8}} | defaults, settings), source)
    return run if run.simulation.dataset else run.with_drift(load_robot(run.simulation.robot).drift)


def guided(run: SimulatedRun, public: int) -> SimulatedRun | None:
    """The run with so many public episodes, if it has no privacy and sets nothing of its own."""
    simulation = run.simulation.model_dump(exclude_unset=True)
    plain = resolve({"privacy": False, "simulation": simulation}, "the dataset")
    own_start = simulation.keys() & {"public", "hidden", "policy", "factory"}
    if own_start or run.model_dump() != plain.model_dump():
        return None
    return resolve({"privacy": False, "simulation": simulation | {"public": public}}, "the dataset")


def with_steps_for(run: SimulatedRun, episodes: int) -> SimulatedRun:
    """Shrink a dataset's default learning rate as the noise outweighs so many episodes."""
    usual = _PRIVATE_DATASET["strategy"]
    if not run.privacy or run.strategy.model_dump() != usual:
        return run
    plan = run.plan(run.cohorts.size or run.simulation.robots)
    rows = episodes if plan.clip == "episode" else run.simulation.robots
    rate = usual["learning_rate"] * min(1.0, rows / (2.5 * plan.episodes_for_a_gain))
    changed = run.model_dump(exclude_unset=True) | {"strategy": usual | {"learning_rate": rate}}
    return check(SimulatedRun, changed, "the dataset")


_PRIVATE_DATASET: dict[str, Any] = {
    "rounds": 40,
    "score_cap": 30.0,
    "task": {"name": "cloning"},
    "strategy": {"name": "fedadam", "learning_rate": 0.003, "decay": True},
    "simulation": {"robots": 10},
}
_GUIDED_DATASET: dict[str, Any] = {
    "rounds": 8,
    "task": {"name": "cloning"},
    "strategy": {"name": "subspace"},
    "simulation": {"robots": 10},
}
_EXACT_DATASET = _PRIVATE_DATASET | {
    "rounds": 250,
    "examples": 128,
    "strategy": {"name": "fedadam", "learning_rate": 0.02, "decay": True},
    "clipping": {"quantile": 0.9},
}
