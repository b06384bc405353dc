"""What robots and their server say to each other."""
