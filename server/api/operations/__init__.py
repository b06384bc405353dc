"""Every operation, by area. The first sentence of a module names its area in the reference."""
