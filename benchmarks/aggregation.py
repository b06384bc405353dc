"""The server's peak memory above idle, while it averages one round's updates from the same Grid."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.harness import grid_of, names
from benchmarks.processes import apart
from covey.client.training.app import client_app
from covey.core.policy.spec import MlpSpec
from covey.core.protocol import wire
from covey.core.system.clock import SystemClock
from covey.core.values import Array
from covey.lab.grid import always_connected, in_process
from covey.privacy.dp.layout import STATISTICS
from covey.privacy.dp.messages import Accepted, Contribution, Ready
from covey.server.training.optimiser import InitialModel
from covey.server.training.rounds import Training
from covey.server.training.run_file import RunFile


def compare(*, quick: bool) -> dict[str, Any]:
    robots, width = (10, 500) if quick else (100, 1000)
    ours, peer = apart(covey, robots, width), apart(flower, robots, width)
    return {
        "ours": ours,
        "peer": peer,
        "unit": "MB",
        "ratio": peer / ours,
        "robots": robots,
        "parameters": width**2,
        "ours_with_four_times_the_robots": apart(covey, 4 * robots, width),
    }


def covey(robots: int, width: int) -> float:
    def answer(context: Context, content: RecordDict) -> RecordDict:
        if (kind := content["covey"]["kind"]) != "Learn":
            return wire.encode(Ready() if kind == "RollCall" else Accepted())
        return wire.encode(Contribution(values=_update(context, width**2 + STATISTICS)))

    inputs = (0.0,) * (width - 1)
    model = MlpSpec(input_offset=inputs, input_scale=inputs, hidden=(), outputs=width)
    run = RunFile.model_validate({"rounds": 1, "privacy": False, "strategy": {"name": "fedavg"}})
    pool = always_connected(lambda: names(robots), b"", SystemClock())
    training = Training(
        run, InitialModel(model=model, weights=np.zeros(width**2, np.float32)), pool
    )
    grid = grid_of(in_process(client_app(answer)), robots)
    peak = _peak_mb(lambda: training.run(grid))
    assert training.history[0].robots == robots
    return peak


def flower(robots: int, width: int) -> float:
    client = ClientApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        arrays, metrics = (
            ArrayRecord([_update(context, width**2)]),
            MetricRecord({"num-examples": 1}),
        )
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    grid, first = grid_of(in_process(client), robots), ArrayRecord([np.zeros(width**2, np.float32)])
    return _peak_mb(lambda: FedAvg(fraction_evaluate=0).start(grid, first, num_rounds=1))


def _update(context: Context, size: int) -> Array:
    return np.random.default_rng(context.node_id).random(size, dtype=np.float32) / size


def _peak_mb(work: Callable[[], object]) -> float:
    def megabytes(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000
        )

    idle = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - idle
