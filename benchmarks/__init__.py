"""Covey beside stock Flower, in one run and on the same work."""

import covey.core  # noqa: F401  (switches telemetry off, for the peer too)
