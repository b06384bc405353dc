"""Fetch, verify, install and revert releases. Start with `updater`."""
