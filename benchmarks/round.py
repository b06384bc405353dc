"""Seconds for a steady round between real processes: each robot takes one step on 64 examples.

Covey's round also has mutual TLS, noise, the secure sum, the robots' budgets and a checkpoint on
disk. Flower's is FedAvg on `flower-superlink` and `flower-supernode` as installed, without TLS.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from benchmarks.deployment import MODEL, Deployment, free_ports, started, wait_for
from benchmarks.processes import apart
from covey.server import forecast, runs
from covey.server.training.run_file import RunFile


def compare(*, quick: bool) -> dict[str, Any]:
    robots, rounds = 3, 2 if quick else 8
    ours_s, peer_s = apart(covey, robots, rounds), apart(flower, robots, rounds)
    return {
        "ours": ours_s,
        "peer": peer_s,
        "unit": "s/round",
        "ratio": peer_s / ours_s,
        "robots": robots,
        "parameters": MODEL.parameters,
    }


def covey(robots: int, rounds: int) -> float:
    fields = {
        "rounds": rounds,
        "episodes": 1,
        "evaluations": 0,
        "privacy": {"epsilon": 8, "colluders": 0},
        "cohorts": {"size": robots},
    }
    with Deployment() as deployment:
        deployment.start(check_in_s=5)
        for number in range(robots):
            deployment.add_robot(number, episodes=1, steps=64)
        run = forecast.start(deployment.fleet, RunFile.model_validate(fields))
        checkpoint = runs.follow(deployment.fleet, run.id).checkpoint
    assert checkpoint and [record.robots for record in checkpoint.history] == [robots] * rounds
    return float(np.median(np.diff([record.time.timestamp() for record in checkpoint.history])))


def flower(robots: int, rounds: int) -> float:
    with ExitStack() as stack:
        home, (port, *others) = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            free_ports(robots + 1),
        )
        address, times, programs = f"127.0.0.1:{port}", home / "times", Path(sys.executable).parent
        _write_app(home, address, {"robots": robots, "rounds": rounds, "times": str(times)})
        environment = os.environ | {
            "FLWR_HOME": str(home),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        plain = "--insecure", "--host", "127.0.0.1", "--port"
        stack.enter_context(started("flower-superlink", *plain, port, environment=environment))
        wait_for(lambda: _listens(port))
        for own in others:
            node = started(
                "flower-supernode", *plain, own, "--superlink", address, environment=environment
            )
            stack.enter_context(node)
        subprocess.run(
            [programs / "flwr", "run", home / "app", "bench"], env=environment, check=True
        )
        wait_for((done := home / "times.done").exists)
        assert done.read_text() == str(rounds)
        return float(np.median(np.diff(np.loadtxt(times)[1:])))


def _write_app(home: Path, address: str, config: dict[str, Any]) -> None:
    parts = {
        "serverapp": "benchmarks.flower_app:server",
        "clientapp": "benchmarks.flower_app:client",
    }
    project = {
        "project": {"name": "bench", "version": "1.0.0", "description": "", "dependencies": []},
        "tool": {"flwr": {"app": {"publisher": "covey", "components": parts, "config": config}}},
    }
    links = {"default": "bench", "bench": {"address": address, "insecure": True}}
    (home / "app").mkdir()
    (home / "app" / "pyproject.toml").write_text(tomli_w.dumps(project))
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": links}))


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
