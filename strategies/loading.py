"""Find the strategy that a run file names: one of Covey's kind, or one of Flower's."""

from flwr.serverapp.strategy import Strategy as FlowerClass
from pydantic import ValidationError

from covey.core.errors import InputError
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.values import describe
from covey.strategies.base import Strategy
from covey.strategies.flower.adapter import FlowerStrategy


def load_strategy(choice: Choice) -> Strategy:
    """Make an installed strategy from its options. Raises `InputError` if it cannot run."""
    strategy_class = plugins.load("strategies", choice.name)
    bases = strategy_class.__mro__ if isinstance(strategy_class, type) else ()
    if FlowerClass in bases:
        try:
            return FlowerStrategy.of(strategy_class, choice.options)
        except ValidationError as error:
            raise InputError(f"{choice.name}: {describe(error)}") from None
        except InputError as error:
            raise InputError(f"{choice.name}: {error}") from None
    if any(base.__module__.startswith("flwr.server.strategy") for base in bases):
        raise InputError(
            f"{choice.name} is written for flwr.server.strategy, Flower's older interface; "
            "derive it from a class of flwr.serverapp.strategy instead"
        )
    if Strategy not in bases:
        raise plugins.wrong_kind(
            "strategies",
            choice.name,
            "a subclass of covey.strategies.base.Strategy or flwr.serverapp.strategy.Strategy",
        )
    strategy: Strategy = plugins.configure("strategies", choice)
    return strategy
