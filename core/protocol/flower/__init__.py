"""The adapter to Flower's internals. No other part of Covey touches them, and ruff checks that.

Start with `link`, the server's side. `node` is the robot's.
"""
