"""Alerts for the people who run a fleet, stored and then posted. Start with `notifications`."""
