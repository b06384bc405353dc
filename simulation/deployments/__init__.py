"""Make a robot's folder from its model and the file that its policy was deployed with.

Start at `new_robot`. Each of `rl_lab`, `rl_gym` and `mjlab` reads one format into a `Deployment`.
"""
