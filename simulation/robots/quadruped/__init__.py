"""A 12 kg quadruped with twelve joints, built from primitives. Start at `robot`."""
