"""The clips that the server holds."""

from sqlalchemy import Boolean, Column, Date, ForeignKey, Integer, String, Table

from covey.compliance.tables import metadata

clips = Table(
    "clips",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("sha256", String, primary_key=True),
    Column("day", Date, nullable=False),
    # The day that it lies in, or `UNKNOWN_DAY`. Then `day` only says when the robot got its log.
    Column("covers", Date, nullable=False, server_default="1970-01-01"),
    Column("spoken", Boolean, nullable=False, default=False),  # it has a transcript
    Column("restricted", Boolean, nullable=False, default=False),  # stored, and not to be used
    info={"erasure": "erased"},
)

stored_objects = Table(
    "holdings",
    metadata,
    Column("name", String, primary_key=True),
    Column("bytes", Integer, nullable=False),
    Column("cold", Boolean, nullable=False),
    info={"erasure": "erased with any clip that it comes from, or with its public episode"},
)

sources = Table(
    "holding_sources",
    metadata,
    Column("holding", String, ForeignKey("holdings.name", ondelete="CASCADE"), primary_key=True),
    Column("robot", String, primary_key=True),
    Column("sha256", String, primary_key=True, index=True),
    info={"erasure": "erased with its holding"},
)
