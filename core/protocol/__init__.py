"""What robots and their server say to each other.

Start with `gateway`, which defines the calls, and `declared`, which lists what may leave a robot.

To add a message between a robot and its server:

1. Define it, its reply and their `Call` in `gateway`, and run `make proto`.
2. List its fields in `declared.MESSAGES`, with the consent that they need.
3. Answer it in the server's `FleetGateway`, in a method with the call's name in snake case.
4. Send it from the robot with `Door.send`.
"""
