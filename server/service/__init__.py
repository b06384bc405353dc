"""`covey serve`: a supervisor, and the two processes that it keeps running.

The gateway is the one port that robots reach. The coordinator holds the SuperLink, runs training,
and does the scheduled tasks. Logs name no robot, subject, site or address. Start at `supervisor`;
`fleet_gateway` answers each call of a robot.
"""
