"""Try a run file on virtual robots, through the same two Flower apps as a real fleet."""
