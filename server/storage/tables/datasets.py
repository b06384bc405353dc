"""Versions of datasets, and the part that each clip gives them."""

from sqlalchemy import Column, Date, ForeignKey, Integer, String, Table, UniqueConstraint

from covey.compliance.tables import Instant, metadata

datasets = Table(
    "datasets",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String, nullable=False),
    Column("version", Integer, nullable=False),
    Column("created", Instant, nullable=False),
    Column("digest", String, nullable=False),
    Column("built_with", Integer, nullable=False),  # parts
    UniqueConstraint("name", "version"),
    info={"erasure": "kept: a name, a count and a hash of hashes"},
)

parts = Table(
    "dataset_parts",
    metadata,
    Column("dataset", Integer, ForeignKey("datasets.id"), primary_key=True),
    Column("robot", String, primary_key=True),
    Column("sha256", String, primary_key=True),  # of the clip
    Column("day", Date, nullable=False),
    Column(
        "holding",
        String,
        ForeignKey("holdings.name", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    Column("steps", Integer, nullable=False),
    info={"erasure": "erased with its clip"},
)
