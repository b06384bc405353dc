"""The software on a robot: it records episodes, finds events, trains and installs releases.

A control loop calls `recorder` and `control`. For the rest, start at `robot`, which `service` runs.
All that leaves the robot passes through `door`.
"""

import covey.core  # noqa: F401  (switches telemetry off)
