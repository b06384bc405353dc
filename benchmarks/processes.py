"""A measurement in a process of its own. It imports little, so that peak memory is the work's."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def apart(measure: Callable[..., T], *arguments: Any) -> T:
    """Measure in a new process, so that neither side inherits the other's memory or caches."""
    print(measure.__name__, *arguments, file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten) as pool:
        return pool.submit(measure, *arguments).result()


def _quieten() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.disable(logging.WARNING)
