"""The ML engineer's pages: runs, clips, dossiers, releases and rollouts. Start in `runs.py`."""
