"""A SCARA arm that picks up objects, guided by a depth camera in its hand. Start at `robot`."""
