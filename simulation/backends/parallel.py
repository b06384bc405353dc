"""Apply a function to many items, in this process or over Ray, with the same results."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Protocol, TypeVar

from covey.core.errors import InputError
from covey.simulation.backends import ray_setup

T = TypeVar("T")
R = TypeVar("R")


class ParallelMap(Protocol):
    """Results come in the items' order. Ray must be able to pickle the function and the items."""

    def __call__(self, function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]: ...


def here(function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]:
    return map(function, items)


def interleaved(function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]:
    """In this process, two at a time: one runs Python while the other waits for its physics."""
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(function, items)


@contextmanager
def over(ray_address: str | None) -> Iterator[ParallelMap]:
    """This process; or Ray, at "local" or at HOST:PORT."""
    if ray_address is None:
        yield here
        return
    if not find_spec("ray"):
        raise InputError("Ray is not installed; install covey[ray]")
    with ray_setup.connected(ray_address) as ray:
        if not ray.cluster_resources().get("CPU"):
            raise InputError(f"the Ray cluster at {ray_address} has no CPU")
        task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_apply)

        def on_ray(function: Callable[[T], R], items: Sequence[T], /) -> Iterator[R]:
            shared = ray.put(function)
            for future in [task.remote(shared, item) for item in items]:
                yield _result(ray, future)

        yield on_ray


def _apply(function: Callable[[T], R], item: T) -> R:
    return function(item)


def _result(ray: Any, future: object) -> Any:
    try:
        return ray.get(future)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError):
            raise cause from None
        last = str(error).strip().splitlines()[-1]
        raise InputError(f"a Ray worker failed ({last}); does each node have this Covey?") from None
