"""What the control loop pays for Covey's runtime, against a bare onnxruntime call.

Both run the bundled quadruped's policy on one thread, one observation at a time. The peer is
`InferenceSession.run` with its feed built beforehand. Covey binds its buffers, so a bare call with
bound buffers, which copies the observation in and the action out and checks nothing, is given too.
They take turns in short bursts, and each figure is the median burst.
"""

import tempfile
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from covey.client.control import Controller
from covey.client.directory import RobotDirectory
from covey.client.settings import RobotSettings
from covey.client.updates import slot_state
from covey.client.updates.slots import Slots
from covey.core.inference.session import open_session
from covey.core.policy.manifest import Manifest, Range
from covey.core.runtime import INPUT, OUTPUT, PolicyRuntime
from covey.core.values import Array
from covey.simulation.loading import load_robot
from covey.simulation.robot import BASE_FILE

BURST = 200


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
    bursts = [[_burst_us(call) for call in calls.values()] for _ in range(5 if quick else 300)]
    found = dict(zip(calls, np.median(bursts, axis=0).round(2).tolist(), strict=True))
    return found | {
        "unit": "microseconds a call",
        "ratio": round(found["peer"] / found["ours"], 2),
        "overhead": round(found["ours"] / found["peer"] - 1, 3),
    }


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
