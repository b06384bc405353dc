"""The Isaac Lab back end: a worker process, in a Python environment of its own."""
