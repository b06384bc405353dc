"""The worker, which runs in Isaac Lab's Python and imports no Covey code. Start at `__main__`."""
