"""The privacy plan, noise, accounting, secure aggregation and redaction."""

import covey.core  # noqa: F401  (switches telemetry off)
