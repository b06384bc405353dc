"""What the server knows of its robots: who they are, where they work, and whose they are.

Start with `roster`.
"""
