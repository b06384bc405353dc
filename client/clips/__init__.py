"""Cut and redact the clip around an event. Start with `extract`."""
