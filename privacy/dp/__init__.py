"""Differential privacy: clipping, noise and accounting. Start with `plan`."""
