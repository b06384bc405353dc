"""How large a policy's actions are, so that exploration and losses suit any units."""

import numpy as np

from covey.core.episode import ACTION
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.robot import RobotKind

_EPISODES = 4
_USUAL_MOVE = 0.25  # of a target, in radians, radians a second or newton metres
_SHARE_OF_RANGE = 0.2  # of a joint's, where that is less


def action_units(robot: RobotKind, policy: Policy) -> Array:
    """A usual change [actuators] of each action. Covey's own perceptrons state theirs.

    For another policy it is the spread of its actions in the nominal scenario, but no less than
    what moves the joint a little, and no more than the action limit.
    """
    contract = robot.contract
    if isinstance(policy.architecture, MlpSpec):
        return np.full(len(contract.actuators), policy.architecture.output_scale)
    rng, runtime = np.random.default_rng(0), PolicyRuntime(to_onnx(policy))
    conditions = robot.nominal_scenario.spread(_EPISODES, rng)
    logs = run_episodes(robot, runtime, conditions, rng, record=True).logs
    actions = np.nan_to_num(np.concatenate([log[ACTION] for log in logs]), posinf=0, neginf=0)

    model, least = robot.model({}), []
    for actuator, joint in zip(contract.actuators, model.actuator_trnid[:, 0], strict=False):
        move = _USUAL_MOVE
        if actuator.control == "position" and model.jnt_limited[joint]:
            move = min(move, _SHARE_OF_RANGE * np.ptp(model.jnt_range[joint]))
        least.append(move / abs(actuator.scale))
    units = np.maximum(actions.std(axis=0, dtype=float), least)
    return np.asarray(np.minimum(units, contract.action_limit or np.inf))
