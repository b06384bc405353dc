"""The observation terms of Isaac Lab and its relatives, as terms of a contract."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from covey.core import signals
from covey.core.episode import ACTION
from covey.core.errors import InputError
from covey.core.policy.contract import MAX_STEPS_AGO
from covey.simulation.deployments.deployment import DeploymentConfig, Table, one_each
from covey.simulation.deployments.joints import ModelJoints
from covey.simulation.described.description import HeightScan
from covey.simulation.described.height_scan import grid

_BASE_SOURCES = {
    "base_lin_vel": {"channel": signals.LINEAR_VELOCITY, "transform": "body_frame"},
    "base_ang_vel": {"channel": signals.ANGULAR_VELOCITY},
    "projected_gravity": {"channel": signals.ORIENTATION, "transform": "gravity"},
    "velocity_commands": {"channel": signals.VELOCITY_COMMAND},
}
_JOINT_TERMS = "joint_pos_rel", "joint_pos", "joint_vel_rel", "joint_vel"
KINDS = *_BASE_SOURCES, *_JOINT_TERMS, "last_action", "gait_phase", "height_scan"


@dataclass(frozen=True)
class TermSettings:
    """One term as a configuration has it. It is clipped, then scaled."""

    name: str
    kind: str  # one of KINDS, or the name of a sensor of the model
    scale: float | Sequence[float] = 1.0
    clip: tuple[float, float] | None = None
    history: int = 1
    offset: float = 0.0
    joints: Sequence[str] | None = None  # else those that the policy moves


def add_term(deployment: DeploymentConfig, model: ModelJoints, settings: TermSettings) -> None:
    """Append a term to the observation. The actuators and the default pose must be there."""
    size, source, offsets = _source(deployment, model, settings)
    if not 1 <= settings.history <= MAX_STEPS_AGO:
        raise InputError(f"{settings.name}: a history may have 1 to {MAX_STEPS_AGO:,} frames")
    term: Table = {"name": settings.name, "size": size}
    if any(offsets):
        term["offset"] = _shortest(offsets)
    scales = one_each(settings.scale, size, f"{settings.name}: scale", "values of the term")
    if set(scales) != {1}:
        term["scale"] = _shortest(scales)
    if clip := finite_clip(settings.clip):
        term["clip"] = clip
    if settings.history > 1:
        term["history"] = settings.history
    if source != {"channel": settings.name}:
        term["source"] = source
    deployment.observation.append(term)


def finite_clip(bounds: tuple[float, float] | None) -> float | tuple[float, float] | None:
    """Bounds as a contract has them: None for no bounds, and one number for both ways."""
    if bounds is None or bounds == (-math.inf, math.inf):
        return None
    low, high = max(bounds[0], -1e30), min(bounds[1], 1e30)
    return high if low == -high else (low, high)


def frame_by_frame(terms: Sequence[Table]) -> list[Table]:
    """The same terms with their histories interleaved: all of the oldest frame comes first."""
    histories = {term.get("history", 1) for term in terms}
    if len(histories) > 1:
        raise InputError("use_gym_history needs the same history_length in each term; correct it")
    frames = []
    for age in reversed(range(max(histories))):
        for term in terms:
            frame = {key: value for key, value in term.items() if key != "history"}
            if age:
                source = term.get("source", {"channel": term["name"]})
                frame["name"] = f"{term['name']}_{age}_ago"
                frame["source"] = source | {"steps_ago": source.get("steps_ago", 0) + age}
            frames.append(frame)
    return frames


def _source(
    deployment: DeploymentConfig, model: ModelJoints, settings: TermSettings
) -> tuple[int, Table, list[float]]:
    """The term's size, its source, and the offset of each value."""
    kind, actuators = settings.kind, deployment.actuators
    if kind in _BASE_SOURCES:
        return 3, dict(_BASE_SOURCES[kind]), []
    if kind in _JOINT_TERMS:
        return _joint_source(deployment, settings)
    if kind == "last_action":
        # Any robot logs its targets, but only a plain position target gives the action back.
        source: Table = {"channel": signals.JOINT_TARGET, "transform": "action"}
        if any("clip" in actuator or "control" in actuator for actuator in actuators):
            source = {"channel": ACTION}
        return len(actuators), source | {"steps_ago": 1}, []
    if kind == "gait_phase":
        return 2, {"channel": settings.name}, []
    if kind == "height_scan":
        deployment.height_scans[settings.name] = {"size_m": (1.6, 1.0), "resolution_m": 0.1}
        deployment.assumed.append(
            f"{settings.name} is a grid of 1.6 by 1 m under the base, with a point every 0.1 m."
        )
        size = len(grid(HeightScan(**deployment.height_scans[settings.name])))
        if isinstance(settings.scale, Sequence) and len(settings.scale) != size:
            raise InputError(
                f"{settings.name} has {len(settings.scale)} values, and the usual grid has {size}; "
                "remove the term, and then add it to description.toml with your grid's size"
            )
        return size, {"channel": settings.name}, [settings.offset] * size
    if kind in model.sensors:
        deployment.assumed.append(f"{settings.name} reads the model's sensor {kind}.")
        return model.sensors[kind], {"channel": kind}, []
    raise InputError(
        f"the observation term {settings.name} is not among {', '.join(KINDS)}; rename it if it "
        "is one of these, give the model a sensor of that name, or write description.toml by hand"
    )


def _joint_source(
    deployment: DeploymentConfig, settings: TermSettings
) -> tuple[int, Table, list[float]]:
    moved = deployment.joints
    joints = list(settings.joints or moved)
    if others := [joint for joint in joints if joint not in moved]:
        raise InputError(
            f"{settings.name} reads {others[0]}, which the policy does not move; write "
            f"description.toml by hand, with a term on passive_{signals.JOINT_POSITION}"
        )
    is_position = settings.kind.startswith("joint_pos")
    source: Table = {"channel": signals.JOINT_POSITION if is_position else signals.JOINT_VELOCITY}
    if joints != moved:
        source["columns"] = [moved.index(joint) for joint in joints]
    if settings.kind != "joint_pos_rel":
        return len(joints), source, []
    defaults = [deployment.default_pose[joint] for joint in joints]
    if joints == moved and defaults == [actuator["offset"] for actuator in deployment.actuators]:
        return len(joints), source | {"transform": "joint_offset"}, []
    return len(joints), source, defaults


def _shortest(values: list[float]) -> float | list[float]:
    return values[0] if len(set(values)) == 1 else values
