"""The daily package: all that a robot recorded, in one folder. See docs/recording.md.

Start with `reader` and `writer`. A writer appends to the `journal`, and `finishing` turns that
into Parquet, MP4 and Opus files.
"""
