"""The processes that the robot's service starts, to ingest and to train. Start with `child`."""
