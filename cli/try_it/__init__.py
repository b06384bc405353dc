"""The commands that need no hardware: demo, simulate, sweep and sim. Start in `demo.py`."""
