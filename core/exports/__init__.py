"""Read a policy that another tool exported, and work out how to run it. Start with `signatures`."""
