"""The way to the server: `remote` is the connection, and `outbox` holds what waits to be sent."""
