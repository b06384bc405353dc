"""Differential privacy, secure aggregation, federated jobs and redaction.

Start with `dp.plan`, from which the clipping, the noise and the accounting all follow.
"""

import covey.core  # noqa: F401  (switches telemetry off)
