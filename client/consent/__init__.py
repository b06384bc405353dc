"""Consent, erasure and the check of the ledger, on the robot. Start at `permissions`."""
