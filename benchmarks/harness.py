"""Virtual robots for the benchmarks of training."""

from datetime import UTC, datetime

from covey.core.system.clock import SimulatedClock
from covey.lab.grid import Delivery, VirtualGrid, node_id
from covey.server.training.exchange import MessageDispatcher, Steps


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
