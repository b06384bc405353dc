"""Turn the fleet's updates into the next weights. Start with `base.Strategy`."""

import covey.core  # noqa: F401  (switches telemetry off)
