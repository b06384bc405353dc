"""Bundled robots, found through the `covey.robots` entry point. Start at `arm.robot`."""
