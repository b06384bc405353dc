"""The adapter to Flower's internals. No other part of Covey touches them, and ruff checks that."""
