"""The clips that robots send, and all that the server makes from them.

Start with `inventory`, which stores them, and `data_engine`, which replays them.
"""
