"""What robots and their server say to each other.

Start with `gateway`, which defines the calls, and `declared`, which lists what may leave a robot.
"""
