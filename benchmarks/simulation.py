"""Steady rounds a second: each robot takes one gradient step on 64 examples, without privacy.

Covey's robots also check consent, check their budget, clip, and log what they send. Flower's run
on its Ray back end, with one actor for each core.
"""

import os
import time
from functools import cache
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.processes import apart
from covey.core.data.dataset import UNDATED
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.model.mlp import perceptron
from covey.core.policy.spec import MlpSpec
from covey.core.values import Array
from covey.lab.simulate import hosts, settings, simulation
from covey.lab.simulate.problem import Shards
from covey.server.training.optimiser import InitialModel
from covey.simulation.backends import ray_setup
from covey.simulation.backends.physics import core_count

MODEL = MlpSpec(input_offset=(0,) * 48, input_scale=(1,) * 48, hidden=(256, 128), outputs=12)
EXAMPLES, RATE = 64, 0.01
WARM_UP = 2  # rounds


def compare(*, quick: bool) -> dict[str, Any]:
    robots, rounds = (4, 4) if quick else (100, 12)
    ours_s, peer_s = apart(covey, robots, rounds), apart(flower, robots, rounds)
    larger_s = apart(covey, 10 * robots, rounds)
    return {
        "ours": 1 / ours_s,
        "peer": 1 / peer_s,
        "unit": "rounds/s",
        "ratio": peer_s / ours_s,
        "robots": robots,
        "parameters": MODEL.parameters,
        "cost_of_ten_times_the_robots": larger_s / ours_s,
    }


def covey(robots: int, rounds: int) -> float:
    fields = {
        "rounds": rounds,
        "episodes": 1,
        "privacy": False,
        "task": {"name": "cloning"},
        "strategy": {"name": "fedavg", "local_steps": 1, "local_learning_rate": RATE},
        "simulation": {"robots": robots},
    }
    channels = (dict(zip((OBSERVATION, ACTION), _data(at), strict=True)) for at in range(robots))
    shards = [[Episode(UNDATED, channel)] for channel in channels]
    start, ends = (
        InitialModel(model=MODEL, weights=MODEL.initial_weights(np.random.default_rng(0))),
        [],
    )
    simulation.train(
        settings.resolve(fields, "the benchmark"),
        Shards(shards, start),
        hosts.this_process,
        lambda label, done, total: ends.append(time.perf_counter()),
    )
    return _steady_s(ends)


def flower(robots: int, rounds: int) -> float:
    from flwr.simulation import run_simulation

    server, client, ends = ServerApp(), ClientApp(), []
    client.train()(_flower_step)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=robots, min_available_nodes=robots)
        first = ArrayRecord(_flower_network().state_dict())
        strategy.start(grid, first, rounds, evaluate_fn=lambda *_: ends.append(time.perf_counter()))

    back_end: Any = {
        "init_args": {"num_cpus": core_count(), "include_dashboard": False, "address": "local"},
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
    }
    with ray_setup.quiet_environment() as variables:
        os.environ.update(variables)
        run_simulation(server, client, robots, backend_config=back_end)
    return _steady_s(ends[1:])


def _flower_step(message: Message, context: Context) -> Message:
    network = _flower_network()
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    inputs, targets = map(torch.from_numpy, _data(int(context.node_config["partition-id"])))
    network.zero_grad()
    ((network(inputs) - targets).square().sum(dim=1).mean() / 2).backward()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.sub_(RATE * parameter.grad)  # type: ignore[operator]
    content = RecordDict(
        {"arrays": ArrayRecord(network.state_dict()), "metrics": MetricRecord({"num-examples": 1})}
    )
    return Message(content, reply_to=message)


@cache
def _flower_network() -> torch.nn.Module:
    return perceptron(MODEL.layer_sizes)


@cache
def _data(robot: int) -> tuple[Array, Array]:
    rows = np.random.default_rng(robot).standard_normal((EXAMPLES, 60), dtype=np.float32)
    return rows[:, :48], rows[:, 48:]


def _steady_s(ends: list[float]) -> float:
    return float(np.median(np.diff(ends[WARM_UP - 1 :])))
