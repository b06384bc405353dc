"""The Isaac Lab back end: a worker process in its own Python environment. Start at `physics`."""
