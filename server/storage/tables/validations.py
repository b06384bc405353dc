"""The verdict of each validation."""

from sqlalchemy import JSON, Column, Date, Integer, String, Table

from covey.compliance.tables import metadata

validations = Table(
    "validations",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("policy_sha256", String, nullable=False, index=True),
    Column("day", Date, nullable=False),
    Column("selection", JSON, nullable=False),
    Column("validation", JSON, nullable=False),
    info={"erasure": "kept: it holds hashes and totals, and is about no person"},
)
