"""The robot's side of training and other federated jobs. Start at `session`."""
