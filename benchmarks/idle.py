"""What the robot's service costs while it does not train, and how soon it stops. It has no peer.

The robot has 200 episodes and a policy of 200,000 parameters. `idle` is with no run. `waiting` is
in a run that lacks a quorum, so the executor is alive. `training` has torch loaded too.
Memory is the sum of the resident sizes, and CPU is a share of one core. A stop is timed from the
moment the conditions file says that charging has ended to the executor's death, while it trains.
"""

import random
import time
from typing import Any

import psutil

from benchmarks.deployment import Deployment, wait_for
from covey.client.service import READY
from covey.client.status import status
from covey.core.system.files import write_atomically
from covey.server import forecast, runs
from covey.server.training.run_file import RunFile


def compare(*, quick: bool) -> dict[str, Any]:
    seconds, stops = (1, 1) if quick else (60, 10)
    with Deployment() as deployment:
        fleet = deployment.start(check_in_s=1 if quick else 30).fleet
        robot, service = deployment.add_robot(0, episodes=4 if quick else 200, steps=300)
        path = robot.directory.path
        wait_for(lambda: status(path).checked_in)
        time.sleep(seconds / 10)
        idle = _cost(service, seconds)

        deployment.add_robot(1, episodes=0, steps=0)[1].kill()
        fields = {"rounds": 1000, "privacy": {"epsilon": 8, "mode": "local"}}
        run = forecast.start(fleet, RunFile.model_validate(fields))
        wait_for(lambda: "1 ready" in runs.find(fleet, run.id).note)
        waiting = _cost(service, seconds)

        runs.stop(fleet, run.id)
        run = forecast.start(
            fleet, RunFile.model_validate(fields | {"cohorts": {"size": 1, "deadline_s": 5}})
        )
        stops_s, training_mb = [], 0.0
        for _ in range(stops):
            done = runs.find(fleet, run.id).summary()["rounds_done"]
            wait_for(lambda done=done: runs.find(fleet, run.id).summary()["rounds_done"] > done)  # type: ignore[misc]
            time.sleep(random.random())
            (executor,) = service.children()
            training_mb = max(training_mb, _cost(service, 0.01)["mb"])
            unplugged = READY.model_copy(update={"charging": False})
            began = time.perf_counter()
            write_atomically(path / "conditions.json", unplugged.to_json())
            wait_for(lambda executor=executor: not executor.is_running(), step_s=0.005)  # type: ignore[misc]
            stops_s.append(time.perf_counter() - began)
            write_atomically(path / "conditions.json", READY.to_json())
    return {
        "idle": idle,
        "waiting": waiting,
        "training_mb": training_mb,
        "longest_stop_s": max(stops_s),
    }


def _cost(service: psutil.Process, seconds: float) -> dict[str, float]:
    parts = [service, *service.children()]
    before = sum(sum(part.cpu_times()[:4]) for part in parts)
    time.sleep(seconds)
    used = sum(sum(part.cpu_times()[:4]) for part in parts) - before
    memory = sum(part.memory_info().rss for part in parts)
    return {"mb": memory / 1e6, "cpu_percent": 100 * used / seconds}
