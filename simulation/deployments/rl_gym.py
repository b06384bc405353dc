"""Read the YAML of unitree_rl_gym's deploy_mujoco or deploy_real.

Its observation is laid out in the scripts, not in the file, so `num_obs` tells which one it is.
"""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.core.errors import InputError
from covey.core.system.files import check
from covey.simulation.deployments.deployment import DeploymentConfig, Settings, Table, one_each
from covey.simulation.deployments.joints import REORDER, ModelJoints
from covey.simulation.deployments.terms import TermSettings, add_term

_GAIT_PERIOD_S = 0.8
_LIN_VEL_SCALE = 2.0  # legged_gym's
_NOT_ABOUT_THE_POLICY = (
    *("policy_path", "xml_path", "simulation_duration", "cmd_init"),
    *("msg_type", "lowcmd_topic", "lowstate_topic"),
)


class _File(Settings):
    num_actions: int = Field(ge=1, le=1000)
    num_obs: PositiveInt
    kps: list[NonNegativeFloat] | NonNegativeFloat
    kds: list[NonNegativeFloat] | NonNegativeFloat
    default_angles: list[float]
    action_scale: list[float] | float
    lin_vel_scale: float | None = None
    ang_vel_scale: float
    dof_pos_scale: float
    dof_vel_scale: float
    cmd_scale: tuple[float, float, float]
    max_cmd: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] | None = None
    # deploy_mujoco
    simulation_dt: PositiveFloat | None = None
    control_decimation: PositiveInt | None = None
    # deploy_real
    control_dt: PositiveFloat | None = None
    leg_joint2motor_idx: list[NonNegativeInt] | None = None
    joint2motor_idx: list[NonNegativeInt] | None = None
    arm_waist_joint2motor_idx: tuple[NonNegativeInt, ...] = ()
    arm_waist_kps: tuple[NonNegativeFloat, ...] = ()
    arm_waist_kds: tuple[NonNegativeFloat, ...] = ()
    arm_waist_target: tuple[float, ...] = ()
    imu_type: str | None = None


def read(fields: Table, model: ModelJoints) -> DeploymentConfig:
    config = check(_File, fields, "as unitree_rl_gym's configuration")
    deployment = DeploymentConfig("unitree_rl_gym", 1 / _period_s(config), config.simulation_dt)
    count = config.num_actions
    columns = {
        "offset": one_each(config.default_angles, count, "default_angles", "actions"),
        "scale": one_each(config.action_scale, count, "action_scale", "actions"),
        "stiffness": one_each(config.kps, count, "kps", "actions"),
        "damping": one_each(config.kds, count, "kds", "actions"),
    }
    for index, joint in enumerate(_joints(config, model, deployment)):
        values = {key: column[index] for key, column in columns.items()}
        deployment.actuators.append({"name": joint} | values)
        deployment.default_pose[joint] = values["offset"]
    for term in _terms(config, deployment):
        add_term(deployment, model, term)
    if config.max_cmd:
        deployment.command = [(-most, most) for most in config.max_cmd]
    else:
        deployment.assume_command()
    if config.imu_type == "torso":
        deployment.assumed.append("Your controller turns the torso's IMU into the base's frame.")
    deployment.note_unread(fields, [*_File.model_fields, *_NOT_ABOUT_THE_POLICY])
    return deployment


def _period_s(config: _File) -> float:
    if config.control_dt:
        return config.control_dt
    if config.simulation_dt and config.control_decimation:
        return config.simulation_dt * config.control_decimation
    raise InputError(
        "it has no control period; give control_dt, or simulation_dt and control_decimation"
    )


def _joints(config: _File, model: ModelJoints, deployment: DeploymentConfig) -> list[str]:
    """The joints that the policy moves. Those that the controller holds go in `deployment`."""
    count, motors = config.num_actions, config.leg_joint2motor_idx or config.joint2motor_idx
    if motors is None:
        joints = list(model.given or model.names)
        if len(joints) != count:
            raise InputError(f"num_actions is {count}, and there are {len(joints)} joints", REORDER)
        source = "--joints" if model.given else "the model"
        deployment.assumed.append(
            f"The policy has the joints in the order of {source}, {joints[0]} to {joints[-1]}."
        )
        return joints
    key = "leg_joint2motor_idx" if config.leg_joint2motor_idx else "joint2motor_idx"
    motors = one_each(motors, count, key, "actions")
    held = config.arm_waist_joint2motor_idx if len(model.motors) > count else ()
    joints, assumed = model.in_sdk_order([*motors, *held], "joint2motor_idx" if held else key)
    deployment.assumed.append(assumed)
    if held:
        targets = one_each(config.arm_waist_target, len(held), "arm_waist_target", "motors")
        stiffness = one_each(config.arm_waist_kps, len(held), "arm_waist_kps", "motors")
        damping = one_each(config.arm_waist_kds, len(held), "arm_waist_kds", "motors")
        for row in zip(joints[count:], targets, stiffness, damping, strict=True):
            deployment.held.append(
                dict(zip(("name", "offset", "stiffness", "damping"), row, strict=True))
            )
    return joints[:count]


def _terms(config: _File, deployment: DeploymentConfig) -> list[TermSettings]:
    scales: dict[str, float | tuple[float, ...]] = {
        "base_ang_vel": config.ang_vel_scale,
        "projected_gravity": 1.0,
        "velocity_commands": config.cmd_scale,
        "joint_pos_rel": config.dof_pos_scale,
        "joint_vel_rel": config.dof_vel_scale,
        "last_action": 1.0,
    }
    plain = 9 + 3 * config.num_actions
    order = "gyro, gravity, command, joint offsets, joint speeds, last action"
    if config.num_obs == plain + 2:
        scales["gait_phase"] = 1.0
        deployment.clocks["gait_phase"] = 1 / _GAIT_PERIOD_S
        order += f", and a gait clock of {_GAIT_PERIOD_S} s"
    elif config.num_obs == plain + 3:
        scales = {"base_lin_vel": config.lin_vel_scale or _LIN_VEL_SCALE} | scales
        order = f"linear velocity times {scales['base_lin_vel']:g}, {order}"
    elif config.num_obs != plain:
        remedy = f"set it to {plain}, and then add your other terms to description.toml"
        for frame in plain, plain + 2, plain + 3:
            if config.num_obs % frame == 0:
                remedy = (
                    f"if that is {config.num_obs // frame} frames, set it to {frame}, and then "
                    "give the terms in description.toml their history or steps_ago"
                )
        raise InputError(
            f"num_obs is {config.num_obs}, but {config.num_actions} joints give {plain}, "
            f"{plain + 2} with a gait clock, or {plain + 3} with the linear velocity; {remedy}"
        )
    deployment.assumed.append(f"The policy sees {order}.")
    return [TermSettings(name=name, kind=name, scale=scale) for name, scale in scales.items()]
