"""Alembic's scripts for the fleet's database. Start with `versions`, which has the changes."""
