"""Episodes as data: made from logs, gathered in datasets, filtered, and cut into clips.

Start with `episode_builder`, which turns a package into episodes.
"""
