"""Physics: scenarios, replay, identification, training in simulation and validation."""

import covey.core  # noqa: F401  (switches telemetry off)
