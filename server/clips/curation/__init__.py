"""Rank the clips, and make datasets of them. Start with `catalogue`."""
