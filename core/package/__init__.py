"""The daily package: all that a robot recorded in one folder. See docs/recording.md."""
