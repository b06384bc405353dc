"""Runs that make no policy: evaluations, statistics and users' own federated jobs."""
