"""The commands that sign a policy and roll it out. Start in `release.py`."""
