"""How long work tells its caller how far it is."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a label, the steps done and the steps in all."""


def silent(label: str, done: int, total: int) -> None:
    """Show no progress."""
