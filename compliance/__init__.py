"""Consent, erasure and the ledger."""

import covey.core  # noqa: F401  (switches telemetry off)
