"""Names, dates and tables, as people write them.

Start with `sheets`, which reads a workbook, or a CSV file through `delimited`.
"""
