"""The worker. It runs as `python -m worker` in Isaac Lab's Python, and imports no Covey code."""
