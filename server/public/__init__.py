"""Public datasets: demonstrations that the server may read, with no differential privacy.

Start with `datasets`.
"""
