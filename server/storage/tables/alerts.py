"""What the fleet has told its people."""

from sqlalchemy import Column, Integer, String, Table, Text

from covey.compliance.tables import Instant, metadata

alerts = Table(
    "alerts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Instant, nullable=False),
    Column("kind", String, nullable=False),
    Column("text", Text, nullable=False),
    Column("once", String, unique=True),  # a hash of the kind and the caller's key
    Column("due", Instant, index=True),  # of the next attempt; none once it is delivered
    Column("attempts", Integer, nullable=False),
    Column("delivered", Instant),
    Column("problem", Text),
    info={"erasure": "kept: it names no person and no robot"},
)
