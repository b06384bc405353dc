"""Run a candidate's ONNX file and the current one in closed loop, on the same episodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, sha256
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes import faults
from covey.simulation.evidence import drawing, gates, search, suites
from covey.simulation.evidence.dossier import Animation, Dossier, FromClips, Replayed
from covey.simulation.evidence.runs import Ran, ScenarioResult, SuiteRunner, inference_ms
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.suites import ScenarioFile, Suite
from covey.simulation.evidence.verdicts import Certified, Validation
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
    """Every gate, the search for failures, and the dossier. `field` is what was fitted to clips.

    `scenarios` join the robot's own, and the generated edge cases.
    """
    new, old = (
        checked(robot, candidate, "the candidate"),
        checked(robot, current, "the current policy"),
    )
    files = [
        suites.sized(scenario_file, settings)
        for scenario_file in (suites.built_in(robot, seed), *scenarios)
    ]
    every = suites.drawn(files)
    _check_budgets(settings, every)
    if field:
        every.append(suites.from_clips(field, seed, settings.episodes))
    rig, map_, measured_ms = (
        SuiteRunner(robot, backend),
        _quickest(map_, backend),
        inference_ms(new),
    )

    ran = rig.measure([(onnx, suite) for suite in every for onnx in (current, candidate)], map_)
    results, extremes = [], []
    for done, suite in enumerate(every, start=1):
        before, after = next(ran), next(ran)
        results.append(_result(suite, before, after))
        extremes += [after.extremes] * (suite.group in ("home", "site"))
        progress("Validating", done, len(every))
    verdicts = gates.judge(results, settings)
    if robot.model({}).actuator_forcelimited.any():
        verdicts.append(gates.saturation(results, settings))
    limit_ms = settings.inference_ms or 500 / robot.contract.control_hz
    verdicts += [*gates.edges(results, settings), gates.inference(measured_ms, limit_ms)]

    impersonal = [result for result in results if result.group != "field"]
    progress("Searching for failures", 0, 2)
    ranges = search.certify(rig, candidate, settings, seed, map_)
    progress("Searching for failures", 1, 2)
    leads = search.leads(impersonal, ranges)
    failures = search.shrink(rig, candidate, current, leads[: settings.failures], seed, map_)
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
        results=tuple(impersonal),
        certified=_certified(extremes),
        ranges=tuple(ranges),
        failures=tuple(failures),
        not_shrunk=tuple(lead.source for lead in leads if lead.source not in shrunk),
        animations=tuple(
            Animation(
                failure=at,
                before=_film(rig, old, failure.file),
                after=_film(rig, new, failure.file),
            )
            for at, failure in enumerate(failures[: settings.animations])
        ),
        from_clips=from_clips if field or replayed else None,
    )
    return ValidationResult(dossier.verdict(measured_ms), dossier)


class QuickCheck:
    """A quick look: `episodes` at home, at each site and from the `field`, and no edge cases.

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
        self._rig, self._current = SuiteRunner(robot, MUJOCO), current
        self._settings = ValidationSettings(episodes=episodes)
        file = suites.sized(suites.built_in(robot, seed, edges=False), self._settings)
        self._suites = suites.drawn([file])
        if field:
            self._suites.append(suites.from_clips(field, seed, episodes))
        self._before: list[Ran] = []

    def validate(self, candidate: bytes, progress: Progress = silent) -> Validation:
        new = checked(self._rig.robot, candidate, "the candidate")
        old = checked(self._rig.robot, self._current, "the current policy")
        self._before = self._before or self._run(self._current, silent)
        results = list(map(_result, self._suites, self._before, self._run(candidate, progress)))
        return Validation(
            candidate_sha256=new.sha256,
            current_sha256=old.sha256,
            comparisons=tuple(result.compared() for result in results),
            gates=tuple(gates.judge(results, self._settings)),
        )

    def _run(self, onnx: bytes, progress: Progress) -> list[Ran]:
        done = []
        for ran in self._rig.measure(
            [(onnx, suite) for suite in self._suites], parallel.interleaved
        ):
            done.append(ran)
            progress("Validating", len(done), len(self._suites))
        return done


def checked(robot: RobotKind, onnx: bytes, name: object) -> PolicyRuntime:
    """A policy that this robot can run, two episodes at a time."""
    contract = robot.contract
    try:
        policy = PolicyRuntime(onnx)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if policy.header.contract != contract:
        raise InputError(
            f"{name}: its contract is not that of {contract.hardware}; "
            "use a policy that was trained or imported for this robot"
        )
    try:
        shape: object = policy(np.tile(contract.observation_offset, (2, 1))).shape
    except Exception as error:  # onnxruntime's errors share no base class
        shape = error
    if shape != (wanted := (2, len(contract.actuators))):
        raise InputError(
            f"{name}: two observations should give actions of shape {wanted}, and give {shape}; "
            "convert it with `covey policy import`"
        )
    return policy


def _quickest(map_: parallel.ParallelMap, backend: Backend) -> parallel.ParallelMap:
    return parallel.interleaved if map_ is parallel.here and backend.name == "mujoco" else map_


def _check_budgets(settings: ValidationSettings, every: Sequence[Suite]) -> None:
    sites = [suite.name for suite in every if suite.group in ("home", "site")]
    if unknown := sorted(settings.interventions_per_100.keys() - set(sites)):
        raise InputError(
            f"validation.interventions_per_100: there is no scenario {unknown[0]!r}; "
            f"choose among {', '.join(sites)}"
        )


def _result(suite: Suite, before: Ran, after: Ran) -> ScenarioResult:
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


def _film(rig: SuiteRunner, policy: PolicyRuntime, file: ScenarioFile) -> drawing.Film:
    (suite,) = suites.drawn([file])
    states, model = rig.play(policy, suite, film=True).states, faults.physical(suite.conditions[0])
    assert states is not None
    return drawing.film(rig.robot.model(model), states[0], rig.robot.contract.control_hz)


def _assets_sha256(robot: RobotKind) -> str:
    """Of the contract, and of the compiled model at home and at the far end of each site."""
    parts = [robot.contract.to_json(), robot.definition]
    for scenario in robot.home, *robot.sites:
        conditions = {name: high for name, (_, high) in scenario.ranges.items()}
        model = robot.model(faults.physical(conditions))
        compiled = np.zeros(mujoco.mj_sizeModel(model), dtype=np.uint8)
        mujoco.mj_saveModel(model, None, compiled)
        parts.append(sha256(compiled.tobytes()).encode())
    return sha256(b"".join(parts))
