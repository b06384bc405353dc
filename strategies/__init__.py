"""Turn the fleet's updates into a new global model."""

import covey.core  # noqa: F401  (switches telemetry off)
