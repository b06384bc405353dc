"""What description.toml cannot say of the arm: its objects, its camera and its teleoperator."""

from pathlib import Path
from types import MappingProxyType

import mujoco
import numpy as np

from covey.core.signals import JOINT_POSITION, JOINT_TORQUE
from covey.core.values import Array
from covey.simulation.described.robot import DescribedRobot
from covey.simulation.described.world import DescribedWorld
from covey.simulation.robots.arm import camera, script
from covey.simulation.robots.arm.camera import Solid
from covey.simulation.scenarios import Conditions

OBJECTS = (
    Solid(round=False, half_m=(0.02, 0.02, 0.02)),
    Solid(round=False, half_m=(0.016, 0.024, 0.018)),
    Solid(round=False, half_m=(0.018, 0.018, 0.027)),
    Solid(round=True, half_m=(0.019, 0.019, 0.026)),
    Solid(round=True, half_m=(0.024, 0.024, 0.018)),
)
_ROUND = np.array([solid.round for solid in OBJECTS])
_HALF_M = np.array([solid.half_m for solid in OBJECTS])
_TOUCH_N = 1.0


class ArmWorld(DescribedWorld):
    def channels(self) -> dict[str, Array]:
        """`slip_m` stands for a tactile sensor: how far the object has slid down the pads."""
        channels, index = super().channels(), self.given["object"].astype(int) % len(OBJECTS)
        joints, position = channels[JOINT_POSITION], channels["object_position_m"]
        rotation, half_m = channels["object_orientation"], _HALF_M[index]
        aim_m = np.linalg.norm((camera.hand(joints)[0] - position)[:, :2], axis=1)
        lag_m = (joints[:, 2] - script.GRASP_M) - (position[:, 2] - half_m[:, 2])
        held = (channels[JOINT_TORQUE][:, 3:] < -_TOUCH_N).all(axis=1)
        held &= self.time_s > script.LIFT_S
        held &= joints[:, 3:].sum(axis=1) > 0.02  # else the fingers have closed on nothing
        return channels | {
            "depth_m": camera.picture(joints, position, rotation, _ROUND[index], half_m),
            "aim_m": aim_m[:, None],
            "slip_m": (held * lag_m.clip(0, 0.012))[:, None],
        }

    def sensed(self, name: str, values: Array) -> Array:
        """A pixel that gives no echo reads zero. A bias makes everything look nearer."""
        if name != "depth_m":
            return super().sensed(name, values)
        noise = self.given["depth_noise_m"][:, None] * self.rng.standard_normal(values.shape)
        lost = self.rng.random(values.shape) < self.given["depth_dropout"][:, None]
        measured = values + noise - self.given["depth_bias_m"][:, None]
        return np.where(lost, 0.0, np.maximum(measured, 0.0))


class Arm(DescribedRobot):
    world_type = ArmWorld
    scripted = True
    # The whole part of `object` is its index.
    own_conditions = MappingProxyType(
        {"object": 0.0, "depth_noise_m": 0.002, "depth_dropout": 0.0, "depth_bias_m": 0.0}
    )

    def __init__(self) -> None:
        super().__init__(Path(__file__).parent)

    def variant(self, given: Conditions) -> int:
        return int(given["object"]) % len(OBJECTS)

    def shape(self, spec: mujoco.MjSpec, variant: int) -> None:
        solid, geom = OBJECTS[variant], spec.geom("object")
        geom.size = solid.half_m
        if solid.round:
            geom.type, geom.size = mujoco.mjtGeom.mjGEOM_CYLINDER, [*solid.half_m[1:], 0]
        spec.body("object").pos[2] = solid.half_m[2]

    def prior(self, observation: Array) -> Array:
        return script.pick(self.contract, self.description.clocks["routine"].hz, observation)
