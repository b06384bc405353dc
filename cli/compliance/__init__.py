"""The privacy officer's commands: consent, requests and the ledger. Start in `consent.py`."""
