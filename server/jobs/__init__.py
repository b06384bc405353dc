"""Runs that make no policy: evaluations, statistics and users' own federated jobs.

Start with `launch`. `reading` lays out their results.
"""
