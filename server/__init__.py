"""Coordinate the fleet: gateway, rounds, clips, releases and rollout."""

import covey.core  # noqa: F401  (switches telemetry off)
