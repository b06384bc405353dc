"""The tables of subjects' requests."""

from sqlalchemy import Boolean, Column, Date, ForeignKey, Integer, String, Table

from covey.compliance.tables import Instant, metadata
from covey.compliance.tables.sealed import SealedName, SealedText

_RECORD = {"erasure": "kept: the record of a request outlives the data"}

requests = Table(
    "requests",
    metadata,
    Column("id", String, primary_key=True),
    Column("kind", String, nullable=False),
    Column("subject", SealedName, nullable=False, index=True),
    Column("due", Date, nullable=False),
    Column("closed", Date, index=True),  # once it is neither open nor restricts data
    Column("record", SealedText, nullable=False),
    info=_RECORD,
)

concerned = Table(
    "request_robots",
    metadata,
    Column("robot", String, primary_key=True),
    Column("request", String, ForeignKey("requests.id", ondelete="CASCADE"), primary_key=True),
    info=_RECORD,
)

certificates = Table(
    "certificates",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("request", String, ForeignKey("requests.id", ondelete="CASCADE"), nullable=False),
    Column("final", Boolean, nullable=False),
    Column("document", SealedText, nullable=False),
    info=_RECORD,
)

holds = Table(
    "holds",
    metadata,
    Column("id", String, primary_key=True),
    Column("released", Date),
    Column("record", SealedText, nullable=False),
    info={"erasure": "kept: it says why data was not erased"},
)

shifts = Table(
    "shifts",
    metadata,
    Column("subject", SealedName, primary_key=True),  # a teleoperator
    Column("robot", String, primary_key=True),
    Column("since", Instant, primary_key=True),
    Column("until", Instant, primary_key=True),
    info={"erasure": "erased"},
)

marks = Table(
    "sweep_marks",
    metadata,
    Column("name", String, primary_key=True),
    Column("time", Instant, nullable=False),
    info={"erasure": "kept: it says when the sweep last ran"},
)

disclosures = Table(
    "disclosures",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("recipient", String, nullable=False),
    Column("time", Instant, nullable=False),
    Column("robot", String, nullable=False, index=True),
    Column("day", Date, nullable=False),  # of the clips
    Column("clips", Integer, nullable=False),
    info={"erasure": "kept: it says who must be told of an erasure"},
)

refinements = Table(
    "policy_sources",
    metadata,
    Column("policy_sha256", String, primary_key=True),
    Column("robot", String, primary_key=True),
    Column("day", Date, primary_key=True),  # of the clips
    info={"erasure": "kept: it says which policies a robot's clips reached, and still do"},
)
