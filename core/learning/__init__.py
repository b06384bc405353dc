"""Put a task and a model together: one episode's loss and gradient. Start with `objective`."""
