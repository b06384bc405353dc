"""The logs on a robot: where they come from, and for how long they are kept."""
