"""Try a run file on virtual robots, with a real fleet's Flower apps. Start at `simulation`."""
