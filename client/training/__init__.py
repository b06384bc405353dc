"""The robot's part in training and in other federated jobs. Start with `session`."""
