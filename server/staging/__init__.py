"""The parts of a rollout: its rules, robots, evidence and record."""
