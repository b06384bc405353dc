"""Releases."""

from sqlalchemy import JSON, Column, Integer, Table, Text

from covey.compliance.tables import metadata

releases = Table(
    "releases",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("manifest", JSON, nullable=False),
    Column("selection", JSON, nullable=False),
    Column("validation", JSON(none_as_null=True)),
    Column("revoked", Text),  # the reason
    info={"erasure": "kept: it is about no person"},
)
