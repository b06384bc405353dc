"""Short, redacted recordings of events. Start at `extract`; `media` adds video and text."""
