"""What a policy is, as plain data that needs no torch. Start with `contract`."""
