"""Run a strategy that was written for Flower on what Covey's robots release."""
