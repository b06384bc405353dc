"""Run the real client and server against virtual robots. Start at `demo.story`."""

import covey.core  # noqa: F401  (switches telemetry off)
