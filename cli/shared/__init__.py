"""What all commands share. Start in `derived.py`.

`output.py` prints, `options.py` has the common options, and `signing.py` those for offline keys.
`derived.py` makes a command from an operation, and `client.py` runs it, on the fleet that
`target.py` chooses. A robot's commands use only `output`, `options` and `target`.
"""
