"""A robot of one joint, which is quick to simulate, and small policies for it."""

import torch
from torch import nn

from covey.core.policy.signature import EPISODE_STEP, GraphInput, RecurrentState, Signature
from covey.simulation.loading import load_robot
from tests.graphs import exported, with_signature

_MODEL = """<mujoco><compiler angle="radian"/><worldbody><body name="plate">
<joint name="turn" axis="0 0 1"/><geom size=".2" mass="5"/></body></worldbody></mujoco>"""
_DESCRIPTION = """
model = "turntable.xml"
base = "fixed"
timestep_s = 0.02
motors = [{ stiffness = 20, damping = 2 }]
commands = { goal = [[0.4, 0.8]] }
success = [{ channel = "joint_position_rad", near = { channel = "goal" }, at_most = 0.15 }]
watch = [{ channel = "joint_position_rad", at_most = 0.2 }]
[contract]
hardware = "turntable"
control_hz = 10
episode_steps = 10
"""
GOAL = 'observation = [{ name = "goal", size = 1, offset = 0.6, scale = 5 }]'


def turntable(folder, *contract, actuator=""):
    """`contract` has lines of the contract, its observation among them."""
    lines = [_DESCRIPTION, f'actuators = [{{ name = "turn"{actuator} }}]', *(contract or [GOAL])]
    (folder / "turntable.xml").write_text(_MODEL)
    (folder / "description.toml").write_text("\n".join(lines))
    return load_robot(folder)


class _Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def policy_of(robot, function, reads="observation", size=1, **signature):
    """The file of a policy without state, whose one input reads this."""
    file = exported(_Function(function), {"obs": torch.zeros(1, size)}, ["out"])
    inputs = [GraphInput(name="obs", shape=(1, size), reads=(reads,))]
    return with_signature(file, robot.contract, Signature(inputs=inputs, action="out", **signature))


def clock(robot):
    """Its action is a hundredth of the episode's step."""
    return policy_of(robot, lambda step: step / 100, reads=EPISODE_STEP)


def summing(robot):
    """Its action is the sum of the episode's raw observations so far."""
    samples = {"obs": torch.zeros(1, 1), "sum_in": torch.zeros(1, 1)}
    module = _Function(lambda obs, total: (total + obs, (total + obs).neg().neg()))
    signature = Signature(
        inputs=[GraphInput(name="obs", shape=(1, 1))],
        state=[RecurrentState(input="sum_in", output="sum_out", shape=(1, 1))],
        action="out",
        scaled=False,
    )
    return with_signature(exported(module, samples, ["out", "sum_out"]), robot.contract, signature)
