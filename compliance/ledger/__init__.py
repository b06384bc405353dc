"""The signed log of what was done, whose personal entries can be erased. Start at `log`."""
