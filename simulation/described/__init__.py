"""A robot that a folder describes, with one TOML file and an MJCF or URDF. Start at `robot`."""
