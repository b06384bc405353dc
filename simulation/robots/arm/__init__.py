"""A SCARA arm that picks objects off a table, by a noisy depth camera in its hand."""
