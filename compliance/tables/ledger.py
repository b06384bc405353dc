"""The table of the ledger."""

from sqlalchemy import Column, Index, Integer, LargeBinary, String, Table, Text

from covey.compliance.tables import metadata
from covey.compliance.tables.sealed import SealedBytes, SealedName, SealedText

entries = Table(
    "ledger_entries",
    metadata,
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("leaf", Text, nullable=False),
    Column("kind", String, nullable=False),  # as in the leaf
    Column("nodes", LargeBinary, nullable=False),  # the hashes of the subtrees that end here
    Column("signature", LargeBinary, nullable=False),  # of the checkpoint that ends here
    Column("subject", SealedName, index=True),
    Column("salt", SealedBytes(public=True)),
    Column("body", SealedText(public=True)),
    Index("ix_ledger_entries_kind", "kind", "position"),
    info={"erasure": "erased: the subject, salt and body go, and the leaf stays"},
)
