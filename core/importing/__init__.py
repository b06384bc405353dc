"""Turn logs of other formats into a Covey package.

Start with `importer`. It chooses a reader (`bags`, `tables` or `lerobot`), which fills an `Intake`.
"""
