"""What the benchmarks share."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypeVar

from covey.core.system.clock import SimulatedClock
from covey.lab.grid import Delivery, VirtualGrid, node_id
from covey.server.training.exchange import MessageDispatcher, Steps

T = TypeVar("T")


def apart(measure: Callable[..., T], *arguments: Any) -> T:
    """Measure in a new process, so that neither side inherits the other's memory or caches."""
    print(measure.__name__, *arguments, file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten) as pool:
        return pool.submit(measure, *arguments).result()


def grid_of(deliver: Delivery, robots: int) -> VirtualGrid:
    return VirtualGrid(deliver, map(node_id, range(robots)), SimulatedClock(datetime.now(UTC)))


def names(robots: int) -> dict[str, int]:
    return {f"robot-{index}": node_id(index) for index in range(robots)}


def run_protocol(protocol: Steps[None], deliver: Delivery, robots: int) -> None:
    nodes, clock = names(robots), SimulatedClock(datetime.now(UTC))
    grid = VirtualGrid(deliver, nodes.values(), clock)
    MessageDispatcher(
        grid=grid,
        nodes=lambda: nodes,
        present=lambda: nodes,
        clock=clock,
        patience_s=1,
        deadline_s=1,
    ).run([protocol])


def _quieten() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.disable(logging.WARNING)
