"""The server's database, object store and vault.

Start with `tables/` for what is stored, and with `vault` for the keys that erasure destroys.
"""
