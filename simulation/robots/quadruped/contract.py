"""What the quadruped's policies see and do."""

from itertools import product

import numpy as np

from covey.core.episode import OBSERVATION
from covey.core.policy.contract import Actuator, Channel, Limit, PolicyContract, Term
from covey.core.values import Array
from covey.simulation.robots.quadruped.body import LEGS, STANCE_RAD, TORQUE_LIMITS_NM

GAIT_HZ = 2.5
ACTION_LIMIT = 2.0
TROT_SIGNS = np.array([1, -1, -1, 1])  # diagonal legs swing together

_PER_JOINT = (0.0,) * len(STANCE_RAD)
_CRUISE = (0.6, 0.0, 0.0)

# Each term, with the half-width of its uniform sensor noise.
_TERMS = (
    (Term(name="linear_velocity", offset=_CRUISE, scale=2.5), 0.03),
    (Term(name="angular_velocity", offset=(0, 0, 0)), 0.06),
    (Term(name="gravity", offset=(0, 0, -1), scale=6), 0.015),
    (Term(name="joint_offset", offset=_PER_JOINT, scale=5), 0.009),
    (Term(name="joint_velocity", offset=_PER_JOINT, scale=0.25), 0.45),
    (Term(name="last_action", offset=_PER_JOINT, scale=2), 0.0),
    (Term(name="command", offset=_CRUISE, scale=3), 0.0),
    (Term(name="gait_clock", offset=(0, 0), scale=1.4), 0.0),
)
OBSERVATION_NOISE = np.concatenate([[noise] * len(term.offset) for term, noise in _TERMS])

# The physics state after its time, as logged: channel, width and standard deviation of the noise.
STATE_CHANNELS = (
    ("odometry_m", 2, 0.002),
    ("height_m", 1, 0.002),
    ("orientation", 4, 0.003),
    ("joint_position_rad", 12, 0.002),
    ("linear_velocity_m_s", 3, 0.03),
    ("angular_velocity_rad_s", 3, 0.03),
    ("joint_velocity_rad_s", 12, 0.2),
)
STATE_NOISE = np.concatenate([[noise] * width for _, width, noise in STATE_CHANNELS])

CONTRACT = PolicyContract(
    hardware="quadruped",
    control_hz=50,
    observation=tuple(term for term, _ in _TERMS),
    actuators=tuple(
        Actuator(name=f"{leg}_{joint}", offset=stance, scale=0.5)
        for (leg, joint), stance in zip(product(LEGS, TORQUE_LIMITS_NM), STANCE_RAD, strict=True)
    ),
    action_limit=ACTION_LIMIT,
    episode_steps=250,
    fall_limits=(Limit(channel="upright", floor=0.5), Limit(channel="clearance_m", floor=0.14)),
    clip_channels=(
        *(Channel(name=name, odometry=name == "odometry_m") for name, _, _ in STATE_CHANNELS),
        Channel(name=OBSERVATION),  # it has the command, without which no other policy can go on
    ),
)


def trot(observation: Array) -> Array:
    """A scripted trot that speeds up learning. By itself it does not walk."""
    sine, cosine = observation[:, CONTRACT.columns("gait_clock")].T
    speed = observation[:, CONTRACT.columns("command")][:, 0]
    lift = np.maximum(np.outer(sine, TROT_SIGNS), 0)
    hip = 0.5 * (lift + np.outer(speed * cosine, TROT_SIGNS))
    knee = 0.3 - 1.3 * lift
    return np.stack([np.zeros_like(hip), hip, knee], axis=2).reshape(len(observation), -1)
