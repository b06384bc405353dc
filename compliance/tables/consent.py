"""The tables of consent."""

from sqlalchemy import Column, Integer, String, Table, Text

from covey.compliance.tables import Instant, metadata
from covey.compliance.tables.sealed import SealedName, SealedText

consents = Table(
    "consents",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("subject", SealedName, nullable=False, index=True),
    Column("act", String, nullable=False, index=True),
    Column("purpose", String),
    Column("reason", String),
    Column("decided", Instant, nullable=False),
    Column("entered", Instant, nullable=False),
    Column("since", Instant, nullable=False),
    Column("until", Instant),
    Column("notice", String),
    Column("method", String, nullable=False),
    Column("proof", Text),
    Column("entry", Integer, nullable=False),  # its position in the ledger
    info={"erasure": "kept: it proves what was allowed, and when, and holds no free text"},
)

consent_remarks = Table(
    "consent_remarks",
    metadata,
    Column("record", String, primary_key=True),
    Column("subject", SealedName, nullable=False, index=True),
    Column("by", SealedText),
    Column("note", SealedText),
    info={"erasure": "erased"},
)

spellings = Table(
    "subject_spellings",
    metadata,
    Column("subject", SealedName, primary_key=True),
    Column("merged_into", SealedName),  # none for another person than those of the same name
    info={"erasure": "kept: it says which spellings of a name are one person"},
)

notices = Table(
    "notices",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("version", String, nullable=False, unique=True),
    Column("language", String, nullable=False),
    Column("text", Text, nullable=False),
    Column("sha256", String, nullable=False),
    Column("added", Instant, nullable=False),
    info={"erasure": "kept: it is the controller's own public text"},
)

withdrawals_heard = Table(
    "withdrawals_heard",
    metadata,
    Column("robot", String, primary_key=True),
    Column("withdrawal", String, nullable=False),
    info={"erasure": "kept: it holds a random id, by which a robot knows that it was heard"},
)
