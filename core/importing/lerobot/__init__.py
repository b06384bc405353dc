"""Read LeRobot datasets, as demonstrations or into a package. Start with `reader`.

`cameras` adds their pictures, and `act` exports a checkpoint of LeRobot's ACT.
"""
