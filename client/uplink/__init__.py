"""The way to the server. Start at `remote`, the connection. `outbox` holds what waits to go."""
