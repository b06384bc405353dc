"""Moved to `covey.simulation.ray_setup`."""

from covey.simulation.ray_setup import connected, quiet_environment

__all__ = ["connected", "quiet_environment"]
