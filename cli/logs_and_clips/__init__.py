"""The commands for logs, clips and datasets. Start in `logs.py`, which needs no fleet."""
