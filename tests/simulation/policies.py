"""The quadruped's teleoperator as one ONNX file, and ways to spoil it."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

from covey.simulation.robot import TEACHER_FILE


def edited(policy, *lines, **constants):
    """The lines make `action` from `observation` and from `given`, the policy's own action."""
    model = onnx.load_model_from_string(policy)
    graph, prefix = model.graph, f"edit{len(model.graph.node)}_"
    graph.node[-1].output[0] = prefix + "given"
    for node in map(parser.parse_node, lines):
        for names in node.input, node.output:
            names[:] = [at if at in ("observation", "action") else prefix + at for at in names]
        graph.node.append(node)
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.float32(value), prefix + name))
    return model.SerializeToString()


def picking(robot, term, column, weights):
    """A matrix that gives one observation value times each weight."""
    matrix = np.zeros((robot.contract.observation_size, len(weights)))
    matrix[robot.contract.columns(term).start + column] = weights
    return matrix


def teleoperator(robot):
    signs = np.repeat([1, -1, -1, 1], 3)
    return edited(
        (robot.policies / TEACHER_FILE).read_bytes(),
        "swing = MatMul(observation, sine)",
        "lift = Relu(swing)",
        "bend = Mul(lift, bends)",
        "sweep = MatMul(observation, cosine)",
        "pace = MatMul(observation, speed)",
        "stride = Mul(sweep, pace)",
        "action = Sum(given, bend, stride, crouch)",
        sine=picking(robot, "gait_clock", 0, signs),
        cosine=picking(robot, "gait_clock", 1, signs * np.tile([0, 0.5, 0], 4)),
        speed=picking(robot, "command", 0, [1]),
        bends=np.tile([0, 0.5, -1.3], 4),
        crouch=np.tile([0, 0, 0.3], 4),
    )


def noisy(robot):
    return edited(
        teleoperator(robot),
        "phase = MatMul(observation, scramble)",
        "unit = Sin(phase)",
        "noise = Mul(unit, size)",
        "action = Add(given, noise)",
        scramble=np.random.default_rng(0).normal(0, 100, (robot.contract.observation_size, 12)),
        size=0.4,
    )


def jerky(robot):
    """Its targets move in steps of 0.2 rad."""
    return edited(
        teleoperator(robot),
        "fine = Div(given, step)",
        "coarse = Round(fine)",
        "action = Mul(coarse, step)",
        step=0.4,
    )


def scaled(robot, factor):
    return edited(teleoperator(robot), "action = Mul(given, factor)", factor=factor)


def timid(robot):
    """It copes with ice, but stands still on any ground when it is asked to go fast."""
    return edited(
        teleoperator(robot),
        "asked = MatMul(observation, speed)",
        "slow = Less(asked, fast)",
        "action = Where(slow, given, still)",
        speed=picking(robot, "command", 0, [1]),
        fast=0.88,
        still=0,
    )
