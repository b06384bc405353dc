"""`covey serve`: a supervisor, and the three processes that it keeps running.

The gateway is the one port that robots reach. The coordinator holds the SuperLink, runs training,
and does the scheduled tasks. The console serves the pages and the API. Logs name no robot, subject,
site or address. Start at `supervisor`; `fleet_gateway` answers each call of a robot.
"""
