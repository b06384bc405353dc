"""The table of whose each robot is, and where it works, over time."""

from sqlalchemy import Column, ForeignKey, Integer, String, Table

from covey.compliance.tables import Instant, metadata
from covey.compliance.tables.sealed import SealedName

ties = Table(
    "ties",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("robot", String, ForeignKey("robots.name"), nullable=False, index=True),
    Column("kind", String, nullable=False),  # site, hardware or subject
    Column("name", SealedName, nullable=False, index=True),
    Column("since", Instant),  # none from before enrolment
    Column("until", Instant),
    info={"erasure": "kept: it says whose consent applied, and where a later request must look"},
)
