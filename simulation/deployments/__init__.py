"""Make a robot's folder from its model and the file that its policy was deployed with.

Start at `new_robot`. `rl_lab`, `rl_gym` and `mjlab` each read a format into a `DeploymentConfig`.
"""
