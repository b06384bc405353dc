"""Long work under the writers' lock, in turns so short that a withdrawal always gets in."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Lock: TypeAlias = Callable[[], AbstractContextManager[object]]

_TURN_S = 0.3


def in_turns(lock: Lock, items: Iterable[T], work: Callable[[T], object]) -> None:
    """Do `work` on each item while holding `lock`. Give `nullcontext` if it is held already."""
    waiting = deque(items)
    while waiting:
        with lock():
            ends_s = time.monotonic() + _TURN_S
            work(waiting.popleft())
            while waiting and time.monotonic() < ends_s:
                work(waiting.popleft())
