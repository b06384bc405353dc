"""Who consents to what, and since when.

Start at `history`, which has the rules. `decisions` stores them, `uses` applies them to a robot's
data, and the `sheet_` modules read them from a spreadsheet.
"""
