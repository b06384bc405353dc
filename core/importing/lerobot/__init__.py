"""Read LeRobot datasets, as demonstrations or into a package. Start with `reader`."""
