"""Scenario files, and the episodes that they stand for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tomli_w
from pydantic import Field, field_validator

from covey.core.errors import InputError
from covey.core.system.files import read_toml
from covey.core.values import Label, Value
from covey.simulation.episodes import faults
from covey.simulation.evidence.settings import MOST_EPISODES, ValidationSettings
from covey.simulation.evidence.verdicts import MAIN_GROUPS, Group
from covey.simulation.robot import Parameter, RobotKind
from covey.simulation.scenarios import Conditions, Scenario

EPISODES_A_CLIP = 4
STREAM = 2**31  # keeps these episodes apart from any that the same seed gives elsewhere


class ScenarioEntry(Scenario):
    name: Label
    group: Literal["home", "site", "edge", "required"] = "site"
    episodes: int | None = Field(default=None, ge=1, le=MOST_EPISODES)  # else as the settings say
    ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)

    @field_validator("ranges", mode="before")
    @classmethod
    def _a_number_is_a_range(cls, ranges: object) -> object:
        if not isinstance(ranges, dict):
            return ranges
        for name, bounds in ranges.items():
            if isinstance(bounds, str | bool):
                raise ValueError(
                    f"{name} is {bounds!r}; give a number or [low, high], without quotes"
                )
        return {
            name: (bounds, bounds) if isinstance(bounds, int | float) else bounds
            for name, bounds in ranges.items()
        }


class ScenarioFile(Value):
    """Its scenarios draw their episodes in turn, from its seed."""

    format: Literal[1] = 1
    seed: int = Field(ge=0, lt=2**32)
    scenario: tuple[ScenarioEntry, ...] = Field(max_length=200)

    @field_validator("scenario")
    @classmethod
    def _not_empty(cls, entries: tuple[ScenarioEntry, ...]) -> tuple[ScenarioEntry, ...]:
        if not entries:
            raise ValueError("add a [[scenario]] table")
        return entries

    def to_toml(self) -> bytes:
        parts = [f"format = {self.format}\nseed = {self.seed}\n"]
        for entry in self.scenario:
            head = tomli_w.dumps(entry.model_dump(exclude={"ranges"}, exclude_none=True))
            lines = [
                tomli_w.dumps({name: low})
                if low == high
                else tomli_w.dumps({name: "?"}).replace('= "?"', f"= [{low!r}, {high!r}]")
                for name, (low, high) in entry.ranges.items()
            ]
            parts.append(f"[[scenario]]\n{head}[scenario.ranges]\n{''.join(lines)}")
        return "\n".join(parts).encode()


@dataclass(frozen=True)
class Suite:
    """The episodes of one scenario. `stream` seeds the world's own draws."""

    name: str
    group: Group
    conditions: Sequence[Conditions]
    stream: tuple[int, ...]


def built_in(robot: RobotKind, seed: int, *, edges: bool = True) -> ScenarioFile:
    nominal = robot.nominal_scenario
    entries = [ScenarioEntry(name=nominal.name, group="home", ranges=nominal.ranges)]
    entries += [ScenarioEntry(name=site.name, ranges=site.ranges) for site in robot.sites]
    return ScenarioFile(seed=seed, scenario=(*entries, *(_edge_cases(robot) if edges else ())))


def read(robot: RobotKind, paths: Iterable[Path]) -> list[ScenarioFile]:
    """Files, and the .toml files in folders."""
    files, seen = [], dict[str, Path]()
    for source in paths:
        matches = sorted(source.glob("[!.]*.[Tt][Oo][Mm][Ll]")) if source.is_dir() else [source]
        if not matches:
            raise InputError(f"{source}: holds no .toml file; name a folder of scenario files")
        for path in matches:
            files.append(file := read_toml(ScenarioFile, path))
            for entry in file.scenario:
                if entry.name in seen:
                    other = seen[entry.name]
                    raise InputError(f"{path}: {entry.name!r} is also in {other}; rename one")
                seen[entry.name] = path
                _check(robot, entry, f"{path}: scenario {entry.name!r}")
    return files


def read_more(
    robot: RobotKind, own: Iterable[ScenarioFile], paths: Sequence[Path]
) -> list[ScenarioFile]:
    """Files that join a fleet's `own`. They replace nothing, so they cannot weaken its gates."""
    taken = {entry.name for file in (built_in(robot, 0), *own) for entry in file.scenario}
    files = read(robot, paths)
    if clashes := taken & {entry.name for file in files for entry in file.scenario}:
        raise InputError(
            f"{min(clashes)!r} is one of the fleet's scenarios; rename it, "
            "or list its file under validation.scenarios in fleet.toml"
        )
    return files


def sized(file: ScenarioFile, settings: ValidationSettings) -> ScenarioFile:
    """With every count stated, so that the file alone fixes its episodes."""

    def counted(entry: ScenarioEntry) -> ScenarioEntry:
        default = settings.episodes if entry.group in MAIN_GROUPS else settings.edge_episodes
        return entry.model_copy(update={"episodes": entry.episodes or default})

    return file.model_copy(update={"scenario": tuple(map(counted, file.scenario))})


def drawn(files: Iterable[ScenarioFile]) -> list[Suite]:
    """From sized files. A scenario takes the place of an earlier one of its name."""
    suites = {}
    for file in files:
        rng = np.random.default_rng([STREAM, file.seed])
        for number, entry in enumerate(file.scenario, start=1):
            conditions = [entry.draw(rng) for _ in range(entry.episodes or 0)]
            stream = STREAM, file.seed, number
            suites[entry.name] = Suite(entry.name, entry.group, conditions, stream)
    return list(suites.values())


def from_clips(fitted: Sequence[Conditions], seed: int, episodes: int) -> Suite:
    """The fits take turns, for at least `episodes` and at most ten times as many."""
    count = min(max(EPISODES_A_CLIP * len(fitted), episodes), 10 * episodes)
    order = np.random.default_rng([STREAM + 1, seed]).permutation(len(fitted))
    conditions = [fitted[index] for index in np.resize(order, count).tolist()]
    return Suite("from clips", "field", conditions, (STREAM + 1, seed, 1))


def known(robot: RobotKind) -> dict[str, Parameter]:
    """The conditions that have a nominal value and bounds."""
    parameters = *robot.fitted, *robot.parameters, *faults.FAULTS
    return {parameter.name: parameter for parameter in parameters}


def _edge_cases(robot: RobotKind) -> list[ScenarioEntry]:
    step_s, any_joint = 1 / robot.contract.control_hz, (0, len(robot.contract.actuators))
    cases: dict[str, dict[str, tuple[float, float]]] = {
        "sensor noise": {"sensor_noise": (0.1, 0.8)},
        "sensor drop-outs": {"sensor_dropout": (0.05, 0.4)},
        "delay": {"delay_s": (min(0.25 * step_s, 1), min(2.5 * step_s, 1))},
        "weak joint": {"weak_joint": any_joint, "weak_joint_strength": (0.1, 0.5)},
        "stuck joint": {"stuck_joint": any_joint},
    }
    if push := known(robot).get("push_m_s"):
        cases["pushes"] = {"push_m_s": (0.15 * push.high, 0.4 * push.high)}
    nominal = robot.nominal_scenario.ranges
    return [
        ScenarioEntry(name=f"edge: {name}", group="edge", ranges=nominal | ranges)
        for name, ranges in cases.items()
    ]


def _check(robot: RobotKind, entry: ScenarioEntry, where: str) -> None:
    parameters = known(robot) | {parameter.name: parameter for parameter in robot.bounds}
    for name, (low, high) in entry.ranges.items():
        if low > high:
            raise InputError(f"{where}: {name} runs from {low:g} down to {high:g}; swap them")
        if (bounds := parameters.get(name)) and not bounds.low <= low <= high <= bounds.high:
            raise InputError(f"{where}: keep {name} between {bounds.low:g} and {bounds.high:g}")
    for end in 0, 1:
        conditions = {name: bounds[end] for name, bounds in entry.ranges.items()}
        try:
            robot.model(faults.physical(conditions))
        except (ValueError, OverflowError, InputError) as error:
            names = {*parameters, *(name for site in robot.sites for name in site.ranges)}
            raise InputError(f"{where}: {error}; choose among {', '.join(sorted(names))}") from None
