"""The server's side of training and other federated jobs. Start at `federated_run`."""
