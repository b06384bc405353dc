"""A robot that a folder describes: one TOML file, and an MJCF or URDF."""
