"""Parse arguments, call one function, print."""

import covey.core  # noqa: F401  (switches telemetry off)
