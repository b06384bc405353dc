"""Where virtual robots live: in this process, or on Ray."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, TypeAlias

from flwr.app import Message

from covey.core.errors import InputError
from covey.core.system.files import scratch_writes
from covey.core.system.temporary import temporary_folder
from covey.core.system.threads import one_thread
from covey.lab.grid import Delivery, in_process
from covey.lab.simulate.robots import VirtualRobotSpec, create_robots
from covey.simulation.backends import ray_setup

Host: TypeAlias = Callable[[Sequence[VirtualRobotSpec]], AbstractContextManager[Delivery]]
"""Keeps virtual robots alive for one run."""


@contextmanager
def this_process(specs: Sequence[VirtualRobotSpec]) -> Iterator[Delivery]:
    with temporary_folder() as folder, scratch_writes(), one_thread():
        yield in_process(create_robots(specs, folder))


@contextmanager
def chosen(ray_address: str | None) -> Iterator[Host]:
    """This process; or Ray, at "local" or at HOST:PORT."""
    if ray_address is None:
        yield this_process
        return
    if not find_spec("ray"):
        raise InputError("Ray is not installed; install covey[ray]")
    with ray_setup.connected(ray_address) as ray:
        worker = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Worker)
        cores = int(ray.available_resources().get("CPU", 0))
        if not cores:
            raise InputError(f"the Ray cluster at {ray_address} has no free CPU")
        workers = [worker.remote() for _ in range(cores)]
        yield lambda specs: _on_ray(ray, workers, specs)


class _Worker:
    """A share of the fleet. Each robot's files stay on the node that holds it."""

    def __init__(self) -> None:
        self._hosting = ExitStack()

    def create_robots(self, specs: Sequence[VirtualRobotSpec]) -> None:
        self._deliver = self._hosting.enter_context(this_process(specs))

    def answer(self, messages: Sequence[Message]) -> list[Message]:
        with scratch_writes():
            return list(self._deliver(messages))

    def close(self) -> None:
        self._hosting.close()


@contextmanager
def _on_ray(ray: Any, workers: list[Any], specs: Sequence[VirtualRobotSpec]) -> Iterator[Delivery]:
    count = len(workers)
    worker_of = {spec.node: i % count for i, spec in enumerate(specs)}

    def deliver(messages: Sequence[Message]) -> list[Message]:
        """Replies keep their order, so that a seed gives the same result as in one process."""
        places = [worker_of[message.metadata.dst_node_id] for message in messages]
        batches = defaultdict(list)
        for message, place in zip(messages, places, strict=True):
            batches[place].append(message)
        pending = {place: workers[place].answer.remote(batch) for place, batch in batches.items()}
        replies = {worker: iter(ray.get(answer)) for worker, answer in pending.items()}
        return [next(replies[place]) for place in places]

    try:
        ray.get([workers[i].create_robots.remote(specs[i::count]) for i in range(count)])
        try:
            yield deliver
        finally:
            ray.get([worker.close.remote() for worker in workers])
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(
            f"a Ray worker failed ({cause}); does each node have this Covey?"
        ) from None
