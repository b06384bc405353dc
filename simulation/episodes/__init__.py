"""Run a policy in closed loop, with faults and a measure of effort. Start at `closed_loop`."""
