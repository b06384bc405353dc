"""The stand-in teleoperator: a timed routine, which sees only what the policy sees."""

import numpy as np
from scipy.ndimage import uniform_filter

from covey.core.policy.contract import PolicyContract
from covey.core.values import Array
from covey.simulation.robots.arm import camera

GRASP_M = -0.092  # the lift's position with the fingers around an object
LIFT_S = 1.7
_SAG_M = 0.004  # of the lift, under the hand's weight
_STEERING = 0.6  # the share of the seen error that each target makes up


def pick(contract: PolicyContract, clock_hz: float, observation: Array) -> Array:
    """Steer over the object, lower, close and lift. Squeeze gently, and harder if it slips."""
    columns = {term.name: contract.columns(term.name) for term in contract.observation}
    terms = {name: observation[:, span] for name, span in columns.items()}
    joints = contract.targets(terms["joints"])
    time_s = (np.arctan2(*terms["routine"].T) + 0.1) % (2 * np.pi) / (2 * np.pi * clock_hz) - 0.05

    error = _locate(terms["depth_m"])
    error *= np.interp(time_s, [1.2, 1.5], [_STEERING, 0])[:, None]
    bend = np.clip(joints[:, 1], 0.3, 2.8)
    shoulder = error[:, 0] / (camera.LINK_M * np.sin(bend))
    elbow = error[:, 1] / camera.LINK_M - shoulder * (1 + np.cos(bend))
    lift = _SAG_M + np.interp(time_s, [0.7, 1.25, LIFT_S, 2.5], [0, GRASP_M, GRASP_M, 0])
    squeeze = np.interp(terms["slip_m"][:, 0], [0.004, 0.009], [0, 0.058])
    finger = np.interp(time_s, [1.25, 1.55], [0.038, -0.012]) - squeeze
    targets = [joints[:, 0] + shoulder, joints[:, 1] + elbow, lift, finger, finger]
    limit = contract.action_limit or np.inf
    return np.asarray(contract.actions(np.column_stack(targets)).clip(-limit, limit), np.float32)


def _locate(depth_m: Array) -> Array:
    """The object's centre [n, 2] in the hand's frame. Pixels count by their neighbours' heights."""
    table_m = np.quantile(depth_m, 0.65, axis=1, keepdims=True)  # so that no bias misleads it
    height_m = np.where(depth_m > 0.01, table_m - depth_m, 0).clip(0, 0.05)
    around = uniform_filter(height_m.reshape(-1, camera.PIXELS, camera.PIXELS), (1, 3, 3))
    weight = np.maximum(height_m - 0.015, 0) * around.reshape(height_m.shape) ** 2
    total = weight.sum(axis=1, keepdims=True) + 1e-7
    return np.asarray((weight * depth_m) @ camera.RAYS[:, :2] / total)
