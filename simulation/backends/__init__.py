"""The simulators that step the physics, and running them in parallel. Start at `choice`."""
