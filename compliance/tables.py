"""The tables of consent, erasure and the ledger. Each says what erasure does to it."""

from datetime import UTC, datetime

from sqlalchemy import (
    Boolean,
    Column,
    Date,
    DateTime,
    Dialect,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
)

metadata = MetaData()


class Instant(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no time zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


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
