"""Plug-ins for Covey. Install them with `pip install ./examples`."""
