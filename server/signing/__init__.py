"""The fleet's signing keys, and the TUF repository that robots update from.

Start with `repository`. `ceremony` collects signatures, and `catalogue` lists the releases.
"""
