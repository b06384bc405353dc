"""Write policies.zip with the first release's own code. Unpack it with `git archive`, and run:

    PYTHONPATH=RELEASE/.typing python tests/release/write_policies.py ARCHIVE

It holds each kind of policy file that `covey simulate` could write, the bundle of each that could
be released, under a key of zeros, and expected.json, which is what the release computed from them.
"""

import json
import sys
from datetime import date
from unittest.mock import patch
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from torch import nn

from covey.core import bundle, model, plugins
from covey.core.contract import Actuator, PolicyContract, Term
from covey.core.manifest import Manifest
from covey.core.onnx_file import to_onnx
from covey.core.policy import Architecture, Policy
from covey.core.runtime import PolicyRuntime
from covey.core.values import sha256

RNG = np.random.default_rng(0)


def contract(actuators, **fields):
    return PolicyContract(
        hardware="toy",
        control_hz=10,
        observation=(Term(name="state", offset=(0, 0, 0)),),
        actuators=tuple(Actuator(name=f"joint_{index}") for index in range(actuators)),
        **fields,
    )


def perceptron(robot, outputs):
    shape = Architecture(input_offset=(0,) * 3, input_scale=(1,) * 3, hidden=(4,), outputs=outputs)
    return to_onnx(Policy(robot, shape, RNG.normal(size=shape.parameters).astype("f4")))


def from_factory(robot, inputs):
    module = nn.Sequential(nn.Linear(inputs, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    with patch.object(plugins, "load", return_value=lambda: module):
        spec, weights = model.from_factory(plugins.Choice(name=f"normed_{inputs}"))
        return model.export(spec, weights, robot, np.zeros((2, inputs)))


FILES = {  # each with the number of its inputs
    "perceptron": (perceptron(contract(2, action_limit=0.5), 2), 3),
    "factory": (from_factory(contract(2, action_limit=0.5), 3), 3),
    "chunked": (perceptron(contract(2), 6), 3),
    "discrete": (perceptron(contract(1), 4), 3),
    "pictures": (from_factory(contract(2), 15), 15),
}

with ZipFile(sys.argv[1], "w", ZIP_DEFLATED) as archive:
    expected = {}
    for name, (onnx, inputs) in FILES.items():
        archive.writestr(f"{name}.onnx", onnx)
        runtime, rows = PolicyRuntime(onnx), RNG.normal(size=(4, inputs)).astype("f4")
        expected[name] = {"inputs": rows.tolist(), "outputs": runtime(rows).tolist()}
        if name in ("perceptron", "factory"):
            manifest = Manifest(
                version=1,
                parent=None,
                day=date(2030, 1, 7),
                hardware=("toy",),
                policy_sha256=sha256(onnx),
                contract=runtime.header.contract,
            )
            archive.writestr(f"{name}.bundle", bundle.seal(manifest, onnx, bytes(32)))
    archive.writestr("expected.json", json.dumps(expected))
