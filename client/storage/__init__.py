"""The episodes and privacy budget that a robot keeps, and for how long. Start with `episodes`."""
