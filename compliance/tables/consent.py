"""The tables of consent."""

from sqlalchemy import Boolean, Column, Integer, String, Table

from covey.compliance.tables import Instant, metadata

consents = Table(
    "consents",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("subject", String, nullable=False, index=True),
    Column("purpose", String, nullable=False),
    Column("granted", Boolean, nullable=False),
    Column("time", Instant, nullable=False),
    info={"erasure": "kept: it proves what was allowed, and when"},
)
