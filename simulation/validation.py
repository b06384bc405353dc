"""Run a candidate's ONNX file and the current one in closed loop, on the same episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from covey.core.errors import InputError, prefixed
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, sha256
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes import faults
from covey.simulation.episodes.driver import Driver
from covey.simulation.evidence import drawing, gates, search, suites
from covey.simulation.evidence.dossier import Animation, Dossier, FromClips, Replayed
from covey.simulation.evidence.runs import Measurement, ScenarioResult, SuiteRunner, inference_ms
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.suites import ScenarioFile, Suite
from covey.simulation.evidence.verdicts import MAIN_GROUPS, Certified, Validation
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions

_DEFAULTS = ValidationSettings()


@dataclass(frozen=True)
class ValidationResult:
    validation: Validation
    dossier: Dossier


def validate(
    robot: RobotKind,
    candidate: bytes,
    current: bytes,
    *,
    settings: ValidationSettings = _DEFAULTS,
    seed: int = 0,
    scenarios: Sequence[ScenarioFile] = (),
    field: Sequence[Conditions] = (),
    replayed: Sequence[Replayed] = (),
    backend: Backend = MUJOCO,
    map_: parallel.ParallelMap = parallel.here,
    progress: Progress = silent,
) -> ValidationResult:
    """Compare two policies' ONNX files in simulation, on the same episodes, with no fleet.

    `scenarios` join the robot's own and the generated edge cases. `field` holds conditions that
    were fitted to clips, and `replayed` their counterfactuals, which the dossier only lists. `map_`
    spreads the work over processes. Returns the verdict and the dossier; a failed gate is no error.
    Raises `InputError` for a policy that this robot cannot run.

        validate(load_robot("quadruped"), candidate, current).validation.passed
    """
    new = checked(robot, candidate, "the candidate")
    old = checked(robot, current, "the current policy")
    files = [suites.sized(file, settings) for file in (suites.built_in(robot, seed), *scenarios)]
    all_suites = suites.drawn(files)
    _check_budgets(settings, all_suites)
    if field:
        all_suites.append(suites.from_clips(field, seed, settings.episodes))
    if map_ is parallel.here and backend.name == "mujoco":
        map_ = parallel.interleaved
    runner, measured_ms = SuiteRunner(robot, backend), inference_ms(new)

    work = [(onnx, suite) for suite in all_suites for onnx in (current, candidate)]
    measurements = runner.measure(work, map_)
    results, extremes = [], []
    for done, suite in enumerate(all_suites, start=1):
        before, after = next(measurements), next(measurements)
        results.append(_result(suite, before, after))
        if suite.group in MAIN_GROUPS:
            extremes.append(after.extremes)
        progress("Validating", done, len(all_suites))
    verdicts = gates.judge(results, settings)
    if np.isfinite(robot.torque_range()).any():
        verdicts.append(gates.saturation(results, settings))
    limit_ms = settings.inference_ms or 500 / robot.contract.control_hz
    verdicts += [*gates.edges(results, settings), gates.inference(measured_ms, limit_ms)]

    without_clips = [result for result in results if result.group != "field"]
    progress("Searching for failures", 0, 2)
    ranges = search.certify(runner, candidate, settings, seed, map_)
    progress("Searching for failures", 1, 2)
    failed = search.failed_scenarios(without_clips, ranges)
    failures = search.shrink(runner, candidate, current, failed[: settings.failures], seed, map_)
    shrunk = {failure.source for failure in failures}
    progress("Searching for failures", 2, 2)
    from_clips = FromClips(result=results[-1] if field else None, replayed=tuple(replayed))
    dossier = Dossier(
        hardware=robot.contract.hardware,
        seed=seed,
        candidate_sha256=new.sha256,
        current_sha256=old.sha256,
        scenarios_sha256=sha256(b"".join(file.to_toml() for file in files)),
        assets_sha256=_assets_sha256(robot),
        simulator=backend.version(),
        settings=settings.model_copy(update={"scenarios": ()}),  # the files are here, not paths
        scenario_files=tuple(files),
        gates=tuple(verdicts),
        comparisons=tuple(result.compared() for result in results),
        results=tuple(without_clips),
        certified=_certified(extremes),
        ranges=tuple(ranges),
        failures=tuple(failures),
        not_shrunk=tuple(scenario.source for scenario in failed if scenario.source not in shrunk),
        animations=tuple(
            Animation(
                failure=index,
                before=_film(runner, old, failure.file),
                after=_film(runner, new, failure.file),
            )
            for index, failure in enumerate(failures[: settings.animations])
        ),
        from_clips=from_clips if field or replayed else None,
    )
    return ValidationResult(dossier.verdict(measured_ms), dossier)


class QuickCheck:
    """A short validation: `episodes` in each of the robot's scenarios and the `field`'s conditions.

    The current policy runs them once, however many candidates are compared with it.
    """

    def __init__(
        self,
        robot: RobotKind,
        current: bytes,
        field: Sequence[Conditions],
        seed: int,
        episodes: int,
    ) -> None:
        self._runner, self._current = SuiteRunner(robot, MUJOCO), current
        self._settings = ValidationSettings(episodes=episodes)
        file = suites.sized(suites.built_in(robot, seed, edges=False), self._settings)
        self._suites = suites.drawn([file])
        if field:
            self._suites.append(suites.from_clips(field, seed, episodes))
        self._before: list[Measurement] = []

    def validate(self, candidate: bytes, progress: Progress = silent) -> Validation:
        new = checked(self._runner.robot, candidate, "the candidate")
        old = checked(self._runner.robot, self._current, "the current policy")
        self._before = self._before or self._run(self._current, silent)
        results = list(map(_result, self._suites, self._before, self._run(candidate, progress)))
        return Validation(
            candidate_sha256=new.sha256,
            current_sha256=old.sha256,
            comparisons=tuple(result.compared() for result in results),
            gates=tuple(gates.judge(results, self._settings)),
        )

    def _run(self, onnx: bytes, progress: Progress) -> list[Measurement]:
        measurements, work = [], [(onnx, suite) for suite in self._suites]
        for measurement in self._runner.measure(work, parallel.interleaved):
            measurements.append(measurement)
            progress("Validating", len(measurements), len(self._suites))
        return measurements


def checked(robot: RobotKind, onnx: bytes, name: object) -> PolicyRuntime:
    """Load a policy. Raises InputError unless this robot can run it, on a batch of two."""
    contract = robot.contract
    with prefixed(name):
        policy = PolicyRuntime(onnx)
    if differences := policy.header.contract.differences(contract):
        raise InputError(
            f"{name}: its contract is not that of {contract.hardware} (they differ in "
            f"{', '.join(differences)}); use a policy that was made for this robot"
        )
    with prefixed(name):
        Driver(policy, 2).act(np.tile(contract.observation_offset, (2, 1)))
    return policy


def _check_budgets(settings: ValidationSettings, all_suites: Sequence[Suite]) -> None:
    sites = [suite.name for suite in all_suites if suite.group in MAIN_GROUPS]
    if unknown := sorted(settings.interventions_per_100.keys() - set(sites)):
        raise InputError(
            f"validation.interventions_per_100: there is no scenario {unknown[0]!r}; "
            f"choose among {', '.join(sites)}"
        )


def _result(suite: Suite, before: Measurement, after: Measurement) -> ScenarioResult:
    conditions = tuple(map(dict, suite.conditions))
    return ScenarioResult(
        name=suite.name,
        group=suite.group,
        conditions=conditions,
        before=before.runs,
        after=after.runs,
    )


def _certified(extremes: Sequence[Array]) -> Certified | None:
    if not any(map(len, extremes)):
        return None
    seen = np.concatenate(extremes)
    return Certified(low=seen.min(axis=0).tolist(), high=seen.max(axis=0).tolist())


def _film(runner: SuiteRunner, policy: PolicyRuntime, file: ScenarioFile) -> drawing.Film:
    (suite,) = suites.drawn([file])
    states = runner.play(policy, suite, film=True).states
    model = runner.robot.model(faults.physical(suite.conditions[0]))
    assert states is not None
    return drawing.film(model, states[0], runner.robot.contract.control_hz)


def _assets_sha256(robot: RobotKind) -> str:
    """Hash the contract, and the compiled model at the upper bounds of each scenario."""
    parts = [robot.contract.to_json(), robot.definition]
    for scenario in robot.all_scenarios:
        model = robot.model(faults.physical(scenario.upper_bounds()))
        compiled = np.zeros(mujoco.mj_sizeModel(model), dtype=np.uint8)
        mujoco.mj_saveModel(model, None, compiled)
        parts.append(sha256(compiled.tobytes()).encode())
    return sha256(b"".join(parts))
