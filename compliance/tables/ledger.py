"""The tables of the ledger."""

from sqlalchemy import Column, Integer, LargeBinary, String, Table, Text

from covey.compliance.tables import metadata

entries = Table(
    "ledger_entries",
    metadata,
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("leaf", Text, nullable=False),
    Column("subject", String, index=True),
    Column("salt", LargeBinary),
    Column("body", Text),
    info={"erasure": "erased: the subject, salt and body go, and the leaf stays"},
)

checkpoints = Table(
    "ledger_checkpoints",
    metadata,
    Column("size", Integer, primary_key=True, autoincrement=False),
    Column("note", Text, nullable=False),
    Column("peaks", LargeBinary, nullable=False),
    info={"erasure": "kept: it holds only hashes"},
)
