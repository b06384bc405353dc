"""Releases, and what the offline keys signed."""

from sqlalchemy import JSON, Column, Integer, String, Table, Text

from covey.compliance.tables import metadata

_KEPT = {"erasure": "kept: it is about no person"}

releases = Table(
    "releases",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("manifest", JSON, nullable=False),
    Column("selection", JSON, nullable=False),
    Column("validation", JSON(none_as_null=True)),
    Column("revoked", Text),  # the reason
    Column("protocol", Integer, nullable=False, server_default="1"),  # the oldest that can run it
    info=_KEPT,
)

signed_roles = Table(  # every root, and the latest targets
    "signed_roles",
    metadata,
    Column("role", String, primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("json", Text, nullable=False),
    info=_KEPT,
)

drafts = Table(  # one at most
    "drafts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("json", Text, nullable=False),
    info=_KEPT,
)
