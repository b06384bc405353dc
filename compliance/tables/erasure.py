"""The tables of subjects' requests."""

from sqlalchemy import Column, Date, ForeignKey, LargeBinary, String, Table

from covey.compliance.tables import Instant, metadata

erasures = Table(
    "erasures",
    metadata,
    Column("id", String, primary_key=True),
    Column("subject", String, nullable=False),
    Column("law", String, nullable=False),
    Column("received", Date, nullable=False),
    Column("due", Date, nullable=False),
    Column("swept", Instant),  # when the server first erased
    Column("completed", Instant),
    info={"erasure": "kept: the record of a request outlives the data"},
)

erasure_receipts = Table(
    "erasure_receipts",
    metadata,
    Column("erasure", String, ForeignKey("erasures.id"), primary_key=True),
    Column("robot", String, primary_key=True),
    Column("signature", LargeBinary),  # once the robot has erased its logs
    info={"erasure": "kept: the record of a request outlives the data"},
)
