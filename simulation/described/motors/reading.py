"""What a compiled model's actuators do, in the units of the joint or tendon that they move.

A linear actuator gives `gain * input + bias[0] + bias[1] * length + bias[2] * velocity`. Its length
is its gear times the joint's position, and the joint feels its force times the gear.
"""

from typing import Literal, NamedTuple, TypeAlias

import mujoco
import numpy as np

from covey.core.values import Array

Control: TypeAlias = Literal["position", "velocity", "torque"]

UNLIMITED = -np.inf, np.inf
_Dyn, _Gain, _Bias, _Trn = mujoco.mjtDyn, mujoco.mjtGain, mujoco.mjtBias, mujoco.mjtTrn
FILTERS = int(_Dyn.mjDYN_FILTER), int(_Dyn.mjDYN_FILTEREXACT)
_POSITION_INPUT = 1  # of a PID actuator's `ctrlspec`; it is then the first of its controls


class Axis(NamedTuple):
    """A hinge, a slide or a tendon."""

    kind: Literal["joint", "tendon"]
    id: int

    def name(self, model: mujoco.MjModel) -> str:
        return str(getattr(model, self.kind)(self.id).name)

    def joints(self, model: mujoco.MjModel) -> dict[int, float]:
        """Its position as a weighted sum of joints. A spatial tendon has none."""
        if self.kind == "joint":
            return {self.id: 1.0}
        wraps = model.tendon_adr[self.id] + np.arange(model.tendon_num[self.id])
        wraps = wraps[model.wrap_type[wraps] == mujoco.mjtWrap.mjWRAP_JOINT]
        return {int(model.wrap_objid[wrap]): float(model.wrap_prm[wrap]) for wrap in wraps}

    def force_range(self, model: mujoco.MjModel) -> tuple[float, float]:
        """The limit on all of its actuators together."""
        prefix = "jnt" if self.kind == "joint" else "tendon"
        if not getattr(model, f"{prefix}_actfrclimited")[self.id]:
            return UNLIMITED
        return ordered(getattr(model, f"{prefix}_actfrcrange")[self.id])


def axis_of(model: mujoco.MjModel, actuator: int) -> Axis | None:
    """None for an actuator on a site, a body or a free joint."""
    kind, target = int(model.actuator_trntype[actuator]), int(model.actuator_trnid[actuator, 0])
    if kind == _Trn.mjTRN_TENDON:
        return Axis("tendon", target)
    on_joint = kind in (int(_Trn.mjTRN_JOINT), int(_Trn.mjTRN_JOINTINPARENT))
    if on_joint and model.jnt_type[target] != mujoco.mjtJoint.mjJNT_FREE:
        return Axis("joint", target)
    return None


def is_enabled(model: mujoco.MjModel, group: int) -> bool:
    return not (0 <= group <= 30 and model.opt.disableactuator >> int(group) & 1)


def actuators_on(model: mujoco.MjModel, axis: Axis) -> list[int]:
    """Those of a disabled group do nothing, and are left out."""
    return [
        actuator
        for actuator in range(model.nactuator)
        if axis_of(model, actuator) == axis and is_enabled(model, model.actuator_group[actuator])
    ]


def label(model: mujoco.MjModel, actuator: int) -> str:
    return str(model.actuator(actuator).name or f"number {actuator}")


def gear(model: mujoco.MjModel, actuator: int) -> float:
    return float(model.actuator_gear[model.actuator_outadr[actuator], 0])


def bias(model: mujoco.MjModel, actuator: int) -> Array:
    if model.actuator_biastype[actuator] != _Bias.mjBIAS_AFFINE:
        return np.zeros(3)
    return np.asarray(model.actuator_biasprm[actuator, :3])


def gains(model: mujoco.MjModel, actuators: list[int]) -> tuple[float, float]:
    """The stiffness and the damping that these actuators give their axis, together."""
    total = np.zeros(2)
    for actuator in actuators:
        total -= bias(model, actuator)[1:] * gear(model, actuator) ** 2
    return float(total[0]), float(total[1])


def controls_offered(model: mujoco.MjModel, actuator: int) -> tuple[Control, ...]:
    """What the actuator's control may stand for. Nothing, if it is not linear, as a muscle is."""
    gain, dynamics = model.actuator_gainprm[actuator, 0], int(model.actuator_dyntype[actuator])
    _, spring, damper = bias(model, actuator)
    if not gear(model, actuator) or model.actuator_plugin[actuator] >= 0:
        return ()
    if model.actuator_gaintype[actuator] == _Gain.mjGAIN_PID:
        return ("position",) if model.actuator_ctrlspec[actuator] & _POSITION_INPUT else ()
    linear_bias = model.actuator_biastype[actuator] <= int(_Bias.mjBIAS_AFFINE)
    if model.actuator_gaintype[actuator] != _Gain.mjGAIN_FIXED or not linear_bias or not gain:
        return ()
    if dynamics == _Dyn.mjDYN_INTEGRATOR:
        return ("velocity",) if spring < 0 else ()
    if dynamics not in (int(_Dyn.mjDYN_NONE), *FILTERS) or spring > 0:
        return ()
    if spring < 0:
        return ("position",)
    if damper < 0:  # a velocity servo, unless it could as well be a motor with back EMF
        return ("velocity",) if gain == -damper else ("torque", "velocity")
    return ("torque",)


def control_per_target(model: mujoco.MjModel, actuator: int, control: Control) -> float:
    """The actuator's control that asks for one unit of position, velocity or torque."""
    gain, ratio = model.actuator_gainprm[actuator, 0], gear(model, actuator)
    _, spring, damper = bias(model, actuator)
    if model.actuator_gaintype[actuator] == _Gain.mjGAIN_PID:
        return ratio
    if control == "torque":
        return float(1 / (gain * ratio))
    return float(ratio * -(spring or damper) / gain)


def control_range(model: mujoco.MjModel, actuator: int) -> Array:
    control = model.actuator_ctrladr[actuator]
    clamps = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
    if clamps and model.actuator_ctrllimited[control]:
        return np.asarray(model.actuator_ctrlrange[control])
    return np.array(UNLIMITED)


def force_range(model: mujoco.MjModel, actuator: int) -> tuple[float, float]:
    """The least and the most that the actuator gives its axis. A motor's `ctrlrange` counts."""
    bounds = np.array(UNLIMITED)
    if controls_offered(model, actuator) == ("torque",):
        forces = model.actuator_gainprm[actuator, 0] * control_range(model, actuator)
        bounds = forces + bias(model, actuator)[0]
    if model.actuator_forcelimited[actuator]:
        bounds = np.clip(bounds, *model.actuator_forcerange[actuator])
    return ordered(bounds * gear(model, actuator))


def ordered(bounds: Array | tuple[float, float]) -> tuple[float, float]:
    return float(min(bounds)), float(max(bounds))
