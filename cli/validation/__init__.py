"""The commands that judge a policy, and show the evidence. Start in `validate.py`."""
