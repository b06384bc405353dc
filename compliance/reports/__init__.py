"""Receipts, the record of processing, the log of requests and audit packs. Start at `audit`."""
