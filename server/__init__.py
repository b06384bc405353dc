"""The server: it enrols robots, trains a policy with them, and validates, signs and rolls it out.

Start with `fleet.Fleet`, which nearly every function here takes first. `api` declares what users can
ask for, and `service` holds the processes. The loose modules are the entry points for scripts.
"""

import covey.core  # noqa: F401  (switches telemetry off)
