"""Run the real client and server against virtual robots."""

import covey.core  # noqa: F401  (switches telemetry off)
