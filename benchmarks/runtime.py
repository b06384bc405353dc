"""What the control loop pays for Covey's runtime, against a bare onnxruntime call.

Both run the bundled quadruped's policy on one thread, one observation at a time. The peer is
`InferenceSession.run` with its feed built beforehand. Covey binds its buffers, so a bare call with
bound buffers, which copies the observation in and the action out and checks nothing, is given too.
They take turns in short bursts, and each figure is the median burst.

The same is timed for an LSTM of the shape of Unitree's G1 policy, with random weights. Its peer
does what a hand-written controller must: scale the observation, and carry the state.
"""

import tempfile
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper, parser

from covey.client.control import Controller
from covey.client.directory import RobotDirectory
from covey.client.settings import RobotSettings
from covey.client.updates import slot_state
from covey.client.updates.slots import Slots
from covey.core.inference.session import open_session
from covey.core.model.onnx_file import with_header
from covey.core.policy.contract import Actuator, PolicyContract, Term
from covey.core.policy.manifest import Manifest, Range
from covey.core.policy.signature import GraphInput, RecurrentState, Signature
from covey.core.runtime import INPUT, OUTPUT, PolicyHeader, PolicyRuntime
from covey.core.values import Array
from covey.simulation.loading import load_robot
from covey.simulation.robot import BASE_FILE

BURST = 200
INPUTS, HIDDEN, ACTIONS = 47, 64, 12


def compare(*, quick: bool) -> dict[str, Any]:
    onnx = (load_robot("quadruped").policies / BASE_FILE).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        manifest = (controller := _controller(Path(folder), onnx)).begin_episode()
    inside = manifest.contract.observation_offset.astype(np.float32)
    outside, session, bound = inside + 2, open_session(onnx), _bound(onnx, inside)
    feed, names = {INPUT: inside[None]}, [OUTPUT]
    np.testing.assert_array_equal(controller(inside), session.run(names, feed)[0][0])
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: controller(inside),
        "peer": lambda: session.run(names, feed),
        "ours_outside_range": lambda: controller(outside),
        "peer_bound": lambda: bound(inside),
    }
    calls |= _recurrent_calls()
    bursts = [[_burst_us(call) for call in calls.values()] for _ in range(5 if quick else 300)]
    found = dict(zip(calls, np.median(bursts, axis=0).round(2).tolist(), strict=True))
    return found | {
        "unit": "microseconds a call",
        "ratio": round(found["peer"] / found["ours"], 2),
        "overhead": round(found["ours"] / found["peer"] - 1, 3),
    }


def _recurrent_calls() -> dict[str, Callable[[], object]]:
    onnx = _recurrent_policy()
    with tempfile.TemporaryDirectory() as folder:
        contract = (controller := _controller(Path(folder), onnx)).begin_episode().contract
    session, seen = open_session(onnx), np.full(INPUTS, 0.5, np.float32)
    offset, scale = np.array([contract.observation_offset, contract.observation_scale], np.float32)
    feed = {name: np.zeros((1, 1, HIDDEN), np.float32) for name in ("h_in", "c_in")}

    def by_hand() -> Array:
        feed["obs"] = ((seen - offset) * scale)[None]
        action, feed["h_in"], feed["c_in"] = session.run(["actions", "h_out", "c_out"], feed)
        return np.asarray(action[0])

    for _ in range(3):
        np.testing.assert_array_equal(controller(seen), by_hand())
    return {"ours_lstm": lambda: controller(seen), "peer_lstm": by_hand}


def _recurrent_policy() -> bytes:
    state = f"float[1, 1, {HIDDEN}]"
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        policy (float[1, {INPUTS}] obs, {state} h_in, {state} c_in)
            => (float[1, {ACTIONS}] actions, {state} h_out, {state} c_out) {{
            first = Constant <value_ints = [0]> ()
            step = Unsqueeze (obs, first)
            steps, h_out, c_out = LSTM <hidden_size = {HIDDEN}> (step, w, r, b, , h_in, c_in)
            memory = Squeeze (h_out, first)
            dense = Gemm (memory, w1, b1)
            hidden = Elu (dense)
            actions = Gemm (hidden, w2, b2)
        }}""")
    shapes = {"w": (1, 4 * HIDDEN, INPUTS), "r": (1, 4 * HIDDEN, HIDDEN), "b": (1, 8 * HIDDEN)}
    rng = np.random.default_rng(0)
    dense = {"w1": (HIDDEN, 32), "b1": (32,), "w2": (32, ACTIONS), "b2": (ACTIONS,)}
    for name, shape in (shapes | dense).items():
        weights = rng.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    contract = PolicyContract(
        hardware="humanoid",
        control_hz=50,
        observation=(Term(name="body", offset=(0.1,) * INPUTS, scale=0.25),),
        actuators=tuple(Actuator(name=f"joint_{index}") for index in range(ACTIONS)),
    )
    states = [
        RecurrentState(input=f"{x}_in", output=f"{x}_out", shape=(1, 1, HIDDEN)) for x in "hc"
    ]
    inputs = (GraphInput(name="obs", shape=(1, INPUTS)),)
    signature = Signature(inputs=inputs, state=tuple(states), action="actions")
    return with_header(model, PolicyHeader(format=2, contract=contract, signature=signature))


def _controller(folder: Path, onnx: bytes) -> Controller:
    contract = (runtime := PolicyRuntime(onnx)).header.contract
    low, high = ((contract.observation_offset + shift).tolist() for shift in (-1, 1))
    manifest = Manifest(
        version=1,
        parent=None,
        day=date(2030, 1, 1),
        hardware=(contract.hardware,),
        policy_sha256=runtime.sha256,
        certified=Range(low=low, high=high),
        contract=contract,
    )
    directory = RobotDirectory.create(
        folder, RobotSettings(name="bench", hardware=contract.hardware)
    )
    (slots := Slots(directory.policies)).store(manifest, onnx)
    slots.change(lambda index: slot_state.assign(index, manifest))
    return Controller(folder)


def _bound(onnx: bytes, example: Array) -> Callable[[Array], Array]:
    session, seen = open_session(onnx), example[None].copy()
    binding, action = session.io_binding(), session.run([OUTPUT], {INPUT: seen})[0]
    binding.bind_input(INPUT, "cpu", 0, np.float32, seen.shape, seen.ctypes.data)
    binding.bind_output(OUTPUT, "cpu", 0, np.float32, action.shape, action.ctypes.data)

    def call(observation: Array) -> Array:
        seen[0] = observation
        session.run_with_iobinding(binding)
        return np.array(action[0])

    return call


def _burst_us(call: Callable[[], object]) -> float:
    began_ns = time.thread_time_ns()
    for _ in range(BURST):
        call()
    return (time.thread_time_ns() - began_ns) / BURST / 1000
