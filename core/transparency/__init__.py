"""The proofs that a ledger only grows. Start with `merkle`."""
