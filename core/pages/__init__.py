"""What the console and the standalone reports share to make HTML. Start with `templates`."""
