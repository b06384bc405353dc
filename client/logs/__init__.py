"""Turn a robot's logs into episodes, clips and reports. Start at `housekeeping`."""
