"""The offline keys, and what they sign."""
