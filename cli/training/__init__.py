"""The commands that start runs: train, refine, ask and evaluate. Start in `train.py`."""
