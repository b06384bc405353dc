"""The ledger, consent, subjects' requests, and the reports that prove them.

It knows a transaction, a clock, a vault and erasable stores, and nothing else of the server. The
packages build on each other in this order: `tables`, `ledger`, `consent`, `requests`, `reports`.
Start with `consent.history`.
"""

import covey.core  # noqa: F401  (switches telemetry off)
