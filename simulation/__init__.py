"""Physics simulation: replay of clips, identification, training and validation.

Start at `robot`, which says what a simulated robot provides, and then `validation` or `inquest`.
"""

import covey.core  # noqa: F401  (switches telemetry off)
