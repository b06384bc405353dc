"""The commands that make a fleet, serve it and look after it. Start in `server.py`."""
