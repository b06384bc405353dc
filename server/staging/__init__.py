"""What each stage of a rollout shows. `rollout` acts on it.

Start with `judge`, which has the rules. `evidence` gathers their input from the robots' reports.
"""
