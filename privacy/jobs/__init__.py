"""Federated jobs: questions that robots answer only through a noised sum. Start with `base`."""
