"""Live on the robot: recorder, events, outbox, trainer and updater."""

import covey.core  # noqa: F401  (switches telemetry off)
