"""Files, locks, clocks, processes and plug-ins, for every other package. Start with `files`."""
