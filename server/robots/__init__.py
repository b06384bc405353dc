"""What the server knows of its robots."""
