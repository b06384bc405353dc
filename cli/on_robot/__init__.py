"""The commands that run on a robot. They import nothing of the server. Start in `robot.py`."""
