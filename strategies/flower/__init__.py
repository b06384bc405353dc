"""Run a strategy written for Flower on what Covey's robots release. Start with `adapter`."""
