"""Subjects' requests and legal holds: their deadlines, and which data they cover.

Start at `subject_requests`, the record, and `filing`, which changes it. `fleet_records` and
`erasable` say what the server must supply.
"""
