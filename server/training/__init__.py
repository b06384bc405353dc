"""Train a policy on the fleet: the run file, the rounds, and the Flower ServerApp."""
