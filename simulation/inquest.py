"""All that replay can say about one clip: the fit, the drift, and what a policy would have done."""

from pathlib import Path

import numpy as np

from covey.core.data.clip import MAX_BYTES, Clip
from covey.core.errors import InputError
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, Value
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.replay import fitting
from covey.simulation.replay.counterfactual import Counterfactual, counterfactual, why_unanswerable
from covey.simulation.replay.fitting import Fit
from covey.simulation.robot import Controller, RobotKind


class Drift(Value):
    """One replay of the whole clip, with no restart."""

    errors: tuple[float, ...]  # after each control step, in units of the sensors' noise
    strays_after_s: float | None  # None if it follows the log to the end


class Inquest(Value):
    simulator: str
    fit: Fit
    nominal: dict[str, float]
    drift_before: Drift
    drift_after: Drift
    counterfactual: Counterfactual | None
    warnings: tuple[str, ...]

    def summary(self) -> dict[str, object]:
        """What `covey replay --json` prints."""
        fit, outcome = self.fit, self.counterfactual
        return {
            "simulator": self.simulator,
            "terrain": fit.terrain,
            "matches": fit.matches,
            "explains": fit.explains,
            "parameters": fit.conditions,
            "undetermined": fit.undetermined,
            "error": {"before": fit.error_before, "after": fit.error_after},
            "worst_window": fit.worst_window,
            "strays_after_s": {
                "before": self.drift_before.strays_after_s,
                "after": self.drift_after.strays_after_s,
            },
            "counterfactual": outcome and outcome.model_dump() | {"would_fall": outcome.would_fall},
            "warnings": self.warnings,
        }

    def sentences(self) -> list[tuple[str, str]]:
        fit, outcome = self.fit, self.counterfactual
        verdict = "matches" + (", and nominal physics does not" if fit.explains else "")
        before, after = (
            "the end" if drift.strays_after_s is None else f"{drift.strays_after_s:.2f} s"
            for drift in (self.drift_before, self.drift_after)
        )
        rows = [
            ("Replay", verdict if fit.matches else "does not match; the clip is not trained on"),
            ("Simulator", self.simulator),
            ("Terrain", "the clip's height map" if fit.terrain != "flat" else "taken to be flat"),
            (
                "Held-out error",
                f"{fit.error_before:.1f} before the fit and {fit.error_after:.1f} after, times the "
                f"sensors' noise; the worst window has {fit.worst_window:.1f}",
            ),
            (
                "Without restarts",
                f"follows the log until {before} before the fit, and {after} after",
            ),
        ]
        if outcome:
            answer = "would have fallen" if outcome.would_fall else "would not have fallen"
            runs = f"{outcome.falls} of {outcome.runs} runs from {outcome.from_s:.1f} s fell"
            rows.append(("The policy", f"{answer}: {runs} within {outcome.seconds:.1f} s"))
        return rows


def read_clip(path: Path, robot: RobotKind) -> Clip:
    """Read a clip's file, to give to `hold`.

    Raises `InputError` if it is damaged, or is not a clip of this kind of robot.

        clip = read_clip(Path("fall.clip"), load_robot("quadruped"))
    """
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        return Clip.checked(data, robot.contract)
    except InputError as error:
        hardware = robot.contract.hardware
        raise InputError(
            f"{path}: {error}; give a clip of {hardware}, or name its --robot"
        ) from None


def hold(
    robot: RobotKind,
    clip: Clip,
    policy: Controller | None = None,
    *,
    seed: int = 0,
    backend: Backend = MUJOCO,
    progress: Progress = silent,
) -> Inquest:
    """Replay a clip in simulation, and fit the physical conditions that reproduce it.

    With a `policy`, it also tries whether that one would have fallen there; `seed` draws its sensor
    noise. Raises `InputError` if the clip is too short or lacks a channel that replay needs.

        hold(robot, read_clip(Path("fall.clip"), robot)).fit.conditions
    """
    progress("Replaying", 0, 3)
    if not (fit := fitting.fit(robot, clip, backend)).conditions:
        raise InputError(
            "the clip cannot be replayed: it needs ten steps or more of the actions, and of each "
            "of the contract's clip_channels at its usual width"
        )
    progress("Replaying", 1, 3)
    before, after = fitting.Replay(robot, clip, backend).drift(
        [{}, fit.conditions | fit.map_errors]
    )
    progress("Replaying", 2, 3)
    outcome, warnings = None, []
    if clip.terrain is not None and fit.terrain == "flat":
        warnings.append("the height map was not used: it is unusable, or this robot takes none")
    if policy is not None:
        outcome = counterfactual(robot, clip, fit, policy, seed=seed, backend=backend)
    if policy is not None and (cause := why_unanswerable(robot, clip, fit)):
        warnings.append(f"nothing can be said about the policy, since {cause}")
    progress("Replaying", 3, 3)
    return Inquest(
        simulator=backend.version(),
        fit=fit,
        nominal={parameter.name: parameter.nominal for parameter in (*robot.fitted, fitting.DELAY)},
        drift_before=_drift(before, robot.contract.control_hz),
        drift_after=_drift(after, robot.contract.control_hz),
        counterfactual=outcome,
        warnings=tuple(warnings),
    )


def _drift(errors: Array, control_hz: float) -> Drift:
    strayed = np.flatnonzero(errors > fitting.LOST_TRACK)
    after_s = (strayed[0] + 1) / control_hz if len(strayed) else None
    return Drift(errors=errors.tolist(), strays_after_s=after_s)
