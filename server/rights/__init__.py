"""Answers to subjects that need the server's own stores: profiles, exports and certificates.

Start at `stores`. Requests and holds themselves are in `compliance.requests`.
"""
