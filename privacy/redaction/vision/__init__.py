"""The detectors and tracking with which `redaction.video` covers people. Start with `masks`."""
