"""Bundled robots. Covey finds them through the `covey.robots` entry point."""
