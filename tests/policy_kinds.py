"""One small policy of each kind that a robot must run, all with three inputs and two actuators."""

from datetime import date
from functools import cache

import numpy as np
import torch
from torch import nn

from covey.client.updates import slot_state
from covey.client.updates.slots import Slots
from covey.core.policy.manifest import Manifest
from covey.core.policy.signature import GraphInput, Signature
from covey.core.runtime import PolicyRuntime
from tests.graphs import exported, lstm_policy, plain_contract, with_signature
from tests.support import toy_policy

CHOICES = [{"name": f"turn_{turn}", "action": [turn, -turn]} for turn in (-1, 0, 1)]
SCALED_TERMS = [
    {"name": "joint", "offset": [0.5], "scale": -2, "clip": 1, "history": 2},
    {"name": "command", "size": 1, "scale": [3]},
]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def policy_of(function, contract=None, inputs=None, dtype=torch.float32, **signature):
    inputs = inputs or [GraphInput(name="obs", shape=(1, 3))]
    samples = {tensor.name: torch.zeros(tensor.shape, dtype=dtype) for tensor in inputs}
    file = exported(Function(function), samples, ["out"])
    signature = Signature(inputs=inputs, action="out", **signature)
    return with_signature(file, contract or plain_contract(3, 2), signature)


def chunk_of_four(obs):
    """The first two values, plus 0, 10, 20 and 30."""
    return obs[:, None, :2] + torch.tensor([[0.0], [10.0], [20.0], [30.0]])


def with_pictures(contract=None):
    cameras = [{"name": name, "height": 4, "width": 6} for name in ("top", "wrist")]
    inputs = [
        GraphInput(name="obs", shape=(1, 3)),
        GraphInput(name="first", shape=(1, 3, 4, 6), reads=["top"]),
        GraphInput(name="second", shape=(1, 4, 6, 3), reads=["wrist"], layout="hwc", white=255),
    ]

    def function(obs, first, second):
        return chunk_of_four(obs) / 10 + first[:, :2, 1, 2] + second[:, 3, 1, 1:] / 255

    return policy_of(function, contract or plain_contract(3, 2, cameras=cameras), inputs)


def with_named_inputs():
    inputs = [
        GraphInput(name="body", shape=(1, 3), reads=["command", "joint"]),
        GraphInput(name="time", shape=(1, 1), reads=["episode_step"]),
    ]
    contract = plain_contract(3, 2, observation=SCALED_TERMS, action_limit=2)
    return policy_of(lambda body, time: body[:, :2] + time / 10, contract, inputs)


def failing_policy(contract=None):
    """onnxruntime raises once the first value is 50 or more."""
    table = torch.ones(50, 2)
    return policy_of(lambda obs: table.index_select(0, obs[:, 0].abs().long()), contract)


KINDS = {
    name: cache(make)
    for name, make in {
        "perceptron": lambda: toy_policy(1),
        "recurrent": lambda: lstm_policy(plain_contract(3, 2, observation=SCALED_TERMS)),
        "named inputs": with_named_inputs,
        "chunks": lambda: policy_of(chunk_of_four),
        "parts of chunks": lambda: policy_of(chunk_of_four, execute=3),
        "ensemble": lambda: policy_of(chunk_of_four, ensemble=0.3),
        "scores": lambda: policy_of(lambda obs: obs * 2, plain_contract(3, 2, choices=CHOICES)),
        "choice": lambda: policy_of(lambda x: x.argmax(1), plain_contract(3, 2, choices=CHOICES)),
        "half precision": lambda: policy_of(lambda obs: obs[:, :2] * 3, dtype=torch.float16),
        "pictures": with_pictures,
    }.items()
}


def steps_for(contract):
    """An episode's observations and pictures, with one takeover and one that is not finite."""
    rng = np.random.default_rng(0)
    for step in range(14):
        observation = rng.normal(size=3).astype(np.float32) * (np.nan if step == 9 else 1)
        pictures = {
            camera.name: rng.integers(256, size=(camera.height, camera.width, 3), dtype=np.uint8)
            for camera in contract.cameras
        }
        yield observation, pictures, step in (2, 3, 4)


def manifest_for(onnx, version=1, **fields):
    runtime = PolicyRuntime(onnx)
    return Manifest(
        version=version,
        parent=None,
        day=date(2030, 1, 7),
        hardware=("toy",),
        policy_sha256=runtime.sha256,
        contract=runtime.header.contract,
        **fields,
    )


def put_in_slot(directory, onnx, version=1, *, shadow=False, **fields):
    manifest, slots = manifest_for(onnx, version, **fields), Slots(directory.policies)
    slots.store(manifest, onnx)
    if shadow:
        slots.change(lambda index: index.but(shadow=manifest))
    else:
        slots.change(lambda index: slot_state.switch(slot_state.assign(index, manifest)))
    return manifest
