"""The episodes of public datasets, and the policies that they went into."""

from sqlalchemy import Boolean, Column, Date, ForeignKey, Integer, String, Table

from covey.compliance.tables import metadata
from covey.compliance.tables.sealed import SealedJSON, SealedName

public_episodes = Table(
    "public_episodes",
    metadata,
    Column("id", String, primary_key=True),  # taken from its content
    Column(
        "holding",
        String,
        ForeignKey("holdings.name", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    Column("dataset", SealedName, nullable=False),
    Column("number", Integer, nullable=False),  # in the folder that it came from
    Column("steps", Integer, nullable=False),
    Column("test", Boolean, nullable=False),
    Column("added", Date, nullable=False),
    Column("subjects", SealedJSON, nullable=False),  # empty if it is nobody's personal data
    info={"erasure": "erased with any of its subjects"},
)

policy_episodes = Table(
    "policy_episodes",
    metadata,
    Column("policy_sha256", String, primary_key=True),
    Column("episode", String, primary_key=True),
    Column("role", String, primary_key=True),
    info={"erasure": "kept: hashes, so that no policy is tested on an episode that shaped it"},
)

policy_subjects = Table(
    "policy_subjects",
    metadata,
    Column("subject", SealedName, primary_key=True),
    Column("policy_sha256", String, primary_key=True),
    Column("role", String, primary_key=True),
    info={"erasure": "kept: it says which policies their public episodes reached, and still do"},
)
