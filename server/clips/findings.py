"""What one clip shows, by itself. It is all personal, and is kept as the clip is."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np
from pydantic import Field

from covey.core.data.clip import Clip
from covey.core.episode import ACTION, OBSERVATION, OPERATOR
from covey.core.errors import InputError
from covey.core.events import Priority
from covey.core.policy.contract import PolicyContract
from covey.core.values import Array, Name, Value
from covey.simulation.backends.choice import Backend
from covey.simulation.replay import fitting
from covey.simulation.replay.fitting import Fit
from covey.simulation.robot import RobotKind

Flag: TypeAlias = Literal["unreadable", "no-controls", "frozen", "absurd", "unmatched"]
Tag: TypeAlias = Literal["failure", "near-fall", "struggled", "corrected", "novel-terrain"]

SAME_MOTION = 5e-3  # fingerprints that differ nowhere by more are those of one motion
_FAILURES = {"fall", "task_failure", "collision"}
_STRUGGLES = {"near_fall", "intervention", "recovery"}
_PRINT_ROWS = _PRINT_COLUMNS = 4
_ROUGH_M = 0.05
_ABSURD = 1e5  # in the units that a network takes and gives
_DEPARTURE = 0.15  # of a parameter's range


class ClipAnalysis(Value):
    format: Literal[1] = 1
    kind: Name
    priority: Priority
    flag: Flag | None  # why it is not trained on
    tags: tuple[Tag, ...] = ()
    steps: int = 0
    ground: tuple[str, ...] = ()  # how it departs from the nominal, as in "low friction"
    features: dict[str, float] = Field(default_factory=dict)
    fingerprints: tuple[tuple[float, ...], ...] = ()
    fit: Fit | None = None


UNREADABLE = ClipAnalysis(kind="unknown", priority="low", flag="unreadable")


def examine(
    contract: PolicyContract, robot: RobotKind | None, backend: Backend, data: bytes
) -> ClipAnalysis:
    """Without a simulated `robot` there is no replay, and so no fit."""
    try:
        clip = Clip.checked(data, contract)
    except InputError:
        return UNREADABLE
    flag, fit = _fault(clip, contract, robot), None
    features, ground = dict(_features(clip, contract)), []
    if features.get("relief_m", 0) > _ROUGH_M:
        ground.append("rough")
    if robot and not flag:
        fit = fitting.fit(robot, clip, backend=backend)
        flag = None if fit.matches else "unmatched"
        features["replay_error"] = float(np.log1p(fit.error_after))
        for parameter in robot.fitted:
            known = fit.matches and parameter.name not in fit.undetermined
            nominal = parameter.nominal
            value = fit.conditions.get(parameter.name, nominal) if known else nominal
            departure = (value - nominal) / (parameter.high - parameter.low)
            features[parameter.name] = departure
            if abs(departure) > _DEPARTURE and fit.explains:
                ground.append(f"{'high' if departure > 0 else 'low'} {parameter.name}")
    return ClipAnalysis(
        kind=clip.header.kind,
        priority=clip.header.priority,
        flag=flag,
        tags=tuple(tags(clip)),
        steps=len(clip.channels.get(ACTION, ())),
        ground=tuple(ground),
        features=features,
        fingerprints=fingerprints(clip, contract),
        fit=fit,
    )


def tags(clip: Clip) -> Iterator[Tag]:
    kinds = {clip.header.kind, *clip.header.also}
    if kinds & _FAILURES:
        yield "failure"
    elif kinds & _STRUGGLES:
        yield "struggled"
    if "near_fall" in kinds and "fall" not in kinds:
        yield "near-fall"
    if clip.channels and clip.channels[OPERATOR].any():
        yield "corrected"


def fingerprints(clip: Clip, contract: PolicyContract) -> tuple[tuple[float, ...], ...]:
    """A few rows on fixed axes: from across the clip, and from just before its event.

    The first survives another manifest, and the second another cut. Both survive rounding.
    """
    parts = list(_motion(clip, contract).values()) or [
        np.nan_to_num(signal.values, posinf=0, neginf=0)
        for _, signal in sorted(clip.telemetry.items())
    ]
    if not (parts := [part for part in parts if part.size]):
        return ()
    spaced = np.linspace(0, 1, _PRINT_ROWS)
    picks = [np.hstack([part[(spaced * (len(part) - 1)).astype(int)] for part in parts])]
    if clip.channels and (end := clip.header.event_row + 1) >= _PRINT_ROWS:
        before = np.hstack([part[end - _PRINT_ROWS : end] for part in parts]).astype(float)
        if np.ptp(before, axis=0).max() > 20 * SAME_MOTION:  # two robots may well rest alike
            picks.append(before)
    width = picks[0].shape[1]
    axes = np.sin(np.outer(np.arange(1, width + 1) ** 2, np.arange(1, _PRINT_COLUMNS + 1)))
    axes /= np.linalg.norm(axes, axis=0)
    return tuple(tuple((rows @ axes).ravel().tolist()) for rows in picks)


def _fault(clip: Clip, contract: PolicyContract, robot: RobotKind | None) -> Flag | None:
    if not clip.channels:
        return "no-controls"
    widths = {ACTION: len(contract.actuators), OPERATOR: 1, OBSERVATION: contract.observation_size}
    if any(clip.channels[name].shape[1] != widths[name] for name in widths.keys() & clip.channels):
        return "unreadable"
    # A replay reads no observation and clips each action, and yet both become labels.
    observed = clip.channels.get(OBSERVATION, contract.observation_offset).astype(float)
    scaled = (observed - contract.observation_offset) * contract.observation_scale
    if max(np.abs(scaled).max(), np.abs(clip.channels[ACTION]).max()) > _ABSURD:
        return "absurd"
    try:
        if robot and robot.physics_state(clip.channels).shape[1] != 1 + len(robot.state_noise):
            return "unreadable"
    except (ValueError, IndexError):
        return "unreadable"
    sensed = [clip.channels[channel.name] for channel in contract.clip_channels]
    stuck = sensed and all((values == values[0]).all() for values in sensed)
    return "frozen" if stuck and (clip.channels[ACTION] != clip.channels[ACTION][0]).any() else None


def _features(clip: Clip, contract: PolicyContract) -> Iterator[tuple[str, float]]:
    for name, values in _motion(clip, contract).items():
        yield f"{name}.spread", float(values.astype(float).std(axis=0).mean())
    if clip.terrain is not None and len(heights := clip.terrain[np.isfinite(clip.terrain)]):
        yield "relief_m", float(np.ptp(np.percentile(heights.astype(float), [5, 95])))


def _motion(clip: Clip, contract: PolicyContract) -> dict[str, Array]:
    """Without odometry, which depends on where the clip was cut."""
    names = ACTION, *(channel.name for channel in contract.clip_channels if not channel.odometry)
    return {name: clip.channels[name] for name in names if clip.channels}
