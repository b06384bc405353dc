"""Alembic's scripts for the fleet's database."""
