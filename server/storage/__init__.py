"""How the server keeps its data."""
