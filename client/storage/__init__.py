"""What a robot keeps on disk, and for how long. Start at `episodes` and `budget`."""
