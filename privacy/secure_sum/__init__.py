"""A secure sum, after Bonawitz et al. 2017, on the sparse graphs of Bell et al. 2020.

Each robot hides its vector under a mask of its own, and one for each neighbour that cancels with
the neighbour's. It deals shares of two secrets: the seed of its own mask, and the key behind its
pairwise masks. For each robot the server may rebuild one of the two: the seed if the robot's
vector is in the sum, and the key if not.

Two exchanges deal the keys and shares for all the sums of a session. Each sum then takes two more.
Start with `member`, the robot's side. `collector` is the server's.
"""
