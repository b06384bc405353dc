"""Parse arguments, call one function, print.

Start in `main.py`, whose table lists every command. Each group of `covey --help` has a package.
"""

import covey.core  # noqa: F401  (switches telemetry off)
