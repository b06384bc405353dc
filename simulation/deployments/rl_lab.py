"""Read the deploy.yaml that unitree_rl_lab writes beside a policy.

`joint_ids_map` gives the SDK's motor for each of the simulator's joints. The gains are in the SDK's
order. The default pose, and any `joint_ids`, are in the simulator's.
"""

from typing import Annotated, Any, TypeAlias

from pydantic import AllowInfNan, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from covey.core.errors import InputError
from covey.core.system.files import check
from covey.simulation.deployments.deployment import DeploymentConfig, Settings, Table, one_each
from covey.simulation.deployments.joints import ModelJoints
from covey.simulation.deployments.terms import TermSettings, add_term, finite_clip, frame_by_frame
from covey.simulation.described.description import Range

_Bound: TypeAlias = Annotated[float, AllowInfNan()]
_Clip: TypeAlias = tuple[_Bound, _Bound]
_CONTROLS = {
    "JointPositionAction": "position",
    "JointVelocityAction": "velocity",
    "JointEffortAction": "torque",
}
_KINDS = {"actions": "last_action", "keyboard_velocity_commands": "velocity_commands"}
_ISAAC_SCAN_OFFSET_M = 0.5


class _Selection(Settings):
    joint_ids: list[NonNegativeInt] | slice | None = None


class _Action(_Selection):
    scale: list[float] | float | None = None
    offset: list[float] | float | None = None
    clip: list[_Clip] | _Clip | None = None  # for each joint, or for all


class _Params(Settings):
    period: PositiveFloat | None = None
    offset: float = _ISAAC_SCAN_OFFSET_M
    asset_cfg: _Selection = _Selection()
    action_name: str | None = None
    command_name: str = "base_velocity"


class _Term(Settings):
    params: _Params | None = None
    scale: list[float] | float | None = None
    clip: _Clip | None = None
    history_length: NonNegativeInt | None = None


class _Layout(Settings):
    """Switches that lie among the terms."""

    use_gym_history: bool = False
    scale_first: bool = False


class _Ranges(Settings):
    lin_vel_x: Range
    lin_vel_y: Range
    ang_vel_z: Range


class _Velocity(Settings):
    ranges: _Ranges


class _File(Settings):
    joint_ids_map: list[NonNegativeInt] = Field(min_length=1)
    step_dt: PositiveFloat
    stiffness: list[NonNegativeFloat]
    damping: list[NonNegativeFloat]
    default_joint_pos: list[float]
    commands: dict[str, Any] | None = None
    actions: dict[str, _Action] = Field(min_length=1)
    observations: dict[str, Any] = Field(min_length=1)


def read(fields: Table, model: ModelJoints) -> DeploymentConfig:
    config = check(_File, fields, "as unitree_rl_lab's deploy.yaml")
    deployment = DeploymentConfig("unitree_rl_lab", 1 / config.step_dt)
    joints, assumed = model.in_sdk_order(config.joint_ids_map, "joint_ids_map")
    deployment.assumed.append(assumed)
    pose = one_each(config.default_joint_pos, len(joints), "default_joint_pos", "joints")
    deployment.default_pose = dict(zip(joints, pose, strict=True))
    gains = dict(zip(joints, _gains(config), strict=True))
    for name, action in config.actions.items():
        for actuator in _actuators(name, action, joints):
            is_torque = actuator.get("control") == "torque"
            deployment.actuators.append(actuator | ({} if is_torque else gains[actuator["name"]]))
    for joint, position in deployment.default_pose.items():
        if joint not in deployment.joints and gains[joint]["stiffness"]:
            deployment.held.append({"name": joint, "offset": position} | gains[joint])
    targets = config.actions.get("JointPositionAction")
    if targets and targets.offset is None and any(pose):
        deployment.assumed.append(
            "Targets count from 0, not from the default pose: no offset is given."
        )
    _read_observations(config, deployment, model, joints)
    deployment.note_unread(fields, _File.model_fields)
    return deployment


def _gains(config: _File) -> list[Table]:
    """In the simulator's order."""
    motors = config.joint_ids_map
    for key, values in {"stiffness": config.stiffness, "damping": config.damping}.items():
        if len(values) <= max(motors):
            raise InputError(
                f"{key} has {len(values)} values, and joint_ids_map counts to motor "
                f"{max(motors)}; give a value for each motor, in the SDK's order"
            )
    return [
        {"stiffness": config.stiffness[motor], "damping": config.damping[motor]} for motor in motors
    ]


def _actuators(name: str, action: _Action, joints: list[str]) -> list[Table]:
    if name not in _CONTROLS:
        raise InputError(
            f"the action term {name} is not among {', '.join(_CONTROLS)}; "
            "rename it if it is one of these, or write description.toml by hand"
        )
    moved = _selected(action, joints, name)
    scale = 1.0 if action.scale is None else action.scale
    scales = one_each(scale, len(moved), f"{name}: scale", "joints")
    offsets = one_each(action.offset or 0.0, len(moved), f"{name}: offset", "joints")
    listed = action.clip if isinstance(action.clip, list) else None
    clips = one_each(
        listed or [action.clip or None] * len(moved), len(moved), f"{name}: clip", "joints"
    )
    actuators = []
    for joint, scale, offset, bounds in zip(moved, scales, offsets, clips, strict=True):
        actuator: Table = {"name": joint, "offset": offset, "scale": scale}
        if clip := finite_clip(bounds):
            actuator["clip"] = clip
        if _CONTROLS[name] != "position":
            actuator["control"] = _CONTROLS[name]
        actuators.append(actuator)
    return actuators


def _selected(selection: _Selection, joints: list[str], name: str) -> list[str]:
    numbers = selection.joint_ids
    if not isinstance(numbers, list):
        return joints[numbers or slice(None)]
    if max(numbers, default=len(joints)) >= len(joints):
        raise InputError(f"{name}: joint_ids must list numbers below {len(joints)}; correct it")
    return [joints[number] for number in numbers]


def _read_observations(
    config: _File, deployment: DeploymentConfig, model: ModelJoints, joints: list[str]
) -> None:
    groups = _groups(config.observations)
    if len(groups) > 1:
        deployment.assumed.append(f"The policy reads {', '.join(groups)} in that order.")
    observation = []
    for group, entries in groups.items():
        layout = check(_Layout, entries, "observations")
        for key, fields in entries.items():
            if key not in _Layout.model_fields and fields is not None:  # null turns a term off
                term = check(_Term, fields, f"observations.{key}")
                name = f"{group}_{key}" if len(groups) > 1 else key
                if term.history_length is None:
                    deployment.assumed.append(f"{name} has one frame: it has no history_length.")
                settings = _settings(name, _KINDS.get(key, key), term, layout, joints)
                _add_channel(config, deployment, settings, term.params or _Params())
                add_term(deployment, model, settings)
        terms, deployment.observation = deployment.observation, []
        observation += frame_by_frame(terms) if layout.use_gym_history and terms else terms
    deployment.observation = observation


def _groups(observations: Table) -> dict[str, Table]:
    """A policy with several inputs has a group of terms for each."""
    groups = {name: fields for name, fields in observations.items() if isinstance(fields, dict)}
    if not groups or any(
        not group or _Term.model_fields.keys() & group for group in groups.values()
    ):
        return {"obs": observations}
    switches = {name: fields for name, fields in observations.items() if name not in groups}
    return {name: switches | group for name, group in groups.items()}


def _settings(
    name: str, kind: str, term: _Term, layout: _Layout, joints: list[str]
) -> TermSettings:
    params, clip = term.params or _Params(), term.clip
    scale = 1.0 if term.scale is None else term.scale
    if clip and layout.scale_first:
        scales = set(scale) if isinstance(scale, list) else {scale}
        if len(scales) != 1 or 0 in scales:
            raise InputError(
                f"{name}: with scale_first, a clip needs one scale for all its values; "
                "remove the clip, or split the term in a description.toml of your own"
            )
        low, high = sorted(bound / min(scales) for bound in clip)
        clip = low, high
    return TermSettings(
        name=name,
        kind=kind,
        scale=scale,
        clip=clip,
        history=term.history_length or 1,
        offset=params.offset,
        joints=_selected(params.asset_cfg, joints, name),
    )


def _add_channel(
    config: _File, deployment: DeploymentConfig, settings: TermSettings, params: _Params
) -> None:
    """Add the command or the clock that a term reads."""
    if settings.kind == "velocity_commands" and not deployment.command:
        if command := (config.commands or {}).get(params.command_name):
            ranges = check(_Velocity, command, f"commands.{params.command_name}").ranges
            deployment.command = ranges.lin_vel_x, ranges.lin_vel_y, ranges.ang_vel_z
        else:
            deployment.assume_command()
    elif settings.kind == "gait_phase":
        if params.period is None:
            raise InputError(f"{settings.name} has no period; give it in seconds, under params")
        deployment.clocks[settings.name] = 1 / params.period
        deployment.assumed.append(
            f"{settings.name} also runs while the command is zero; if not, set its zero_without."
        )
    elif settings.kind == "last_action" and params.action_name and len(config.actions) > 1:
        raise InputError(
            f"{settings.name} reads only {params.action_name}; "
            "write description.toml by hand, with columns in that term's source"
        )
