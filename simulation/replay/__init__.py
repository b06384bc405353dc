"""Replay a clip in simulation, and fit the physics that reproduces it. Start at `fitting`."""
