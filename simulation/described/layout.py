"""Which logged channel holds each value of a model's physics state."""

from dataclasses import dataclass
from typing import Self

import mujoco
import numpy as np

from covey.core import signals
from covey.core.errors import InputError
from covey.core.values import Array
from covey.simulation.backends.physics import FULL_STATE
from covey.simulation.described.assembly import base_of
from covey.simulation.described.motors.drives import Drives

HEIGHT = "height_m"
UPRIGHT = "upright"  # the cosine of the base's tilt
CLEARANCE = "clearance_m"  # the base's height above the mean ground
INTERNAL = "actuator_state"  # names the values of a state that no log holds

# The standard deviation with which a state channel is logged, by how its name ends.
_NOISE = {"orientation": 0.003, "joint_velocity_rad_s": 0.2, "_s": 0.03, "": 0.002}


@dataclass(frozen=True)
class StateLayout:
    """The state holds its time, positions and velocities, and then what actuators remember.

    No channel holds that last part. An actuator on a tendon has no column of its own, and is given
    that of the time: the tendon's joints are among the passive ones.
    """

    columns: dict[str, Array]
    size: int
    base: int | None  # the body of a floating base
    loose: tuple[str, ...]  # other bodies with a free joint

    @classmethod
    def of(cls, model: mujoco.MjModel, drives: Drives) -> Self:
        position, velocity = 1 + model.jnt_qposadr, 1 + model.nq + model.jnt_dofadr
        actuated = drives.joints[drives.on_joint]
        base, loose = base_of(model, drives.joints[0]), []
        free = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_FREE)
        columns = {
            signals.JOINT_POSITION: np.where(drives.on_joint, position[drives.joints], 0),
            signals.JOINT_VELOCITY: np.where(drives.on_joint, velocity[drives.joints], 0),
        }
        if len(passive := np.setdiff1d(np.arange(model.njnt), [*actuated, *free])):
            columns[f"passive_{signals.JOINT_POSITION}"] = position[passive]
            columns[f"passive_{signals.JOINT_VELOCITY}"] = velocity[passive]
        for joint in free:
            pose, rates = position[joint] + np.arange(7), velocity[joint] + np.arange(6)
            if joint == base:
                prefix = ""
                columns |= {signals.ODOMETRY: pose[:2], HEIGHT: pose[2:3]}
            else:
                if not (name := model.body(model.jnt_bodyid[joint]).name):
                    raise InputError("a loose body has no name, so no log can hold it; name it")
                loose.append(name)
                prefix = f"{name}_"
                columns[f"{name}_position_m"] = pose[:3]
            columns[prefix + signals.ORIENTATION] = pose[3:]
            columns[prefix + signals.LINEAR_VELOCITY] = rates[:3]  # in the world's frame
            columns[prefix + signals.ANGULAR_VELOCITY] = rates[3:]  # in the body's
        body = None if base is None else int(model.jnt_bodyid[base])
        return cls(columns, mujoco.mj_stateSize(model, FULL_STATE), body, tuple(loose))

    def default_noise(self) -> dict[str, float]:
        return {
            name: next(noise for ending, noise in _NOISE.items() if name.endswith(ending))
            for name in self.columns
        }

    def names(self) -> list[str]:
        """Of each value after the time."""
        named = {
            int(column): f"{name}[{index}]"
            for name, columns in self.columns.items()
            for index, column in enumerate(columns)
        }
        return [named.get(column, f"{INTERNAL}[{column}]") for column in range(1, self.size)]
