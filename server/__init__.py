"""The server: it enrols robots, trains a policy with them, and validates, signs and rolls it out.

Start with `fleet.Fleet`, which nearly every function here takes first. `api` declares each
operation, and `service` holds the processes. Most loose modules are entry points for scripts.
"""

import covey.core  # noqa: F401  (switches telemetry off)
