"""Install signed releases, and revert bad ones. Start at the rules in `slot_state`."""
