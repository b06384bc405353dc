"""The fleet's tables, each with what erasure does to it. Start with `robots`.

A change here needs a migration.
"""
