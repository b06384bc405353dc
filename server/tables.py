"""The fleet's tables. A change here needs a migration, and each says what erasure does to it."""

from sqlalchemy import JSON, Column, Date, ForeignKey, Integer, String, Table, Text

from covey.compliance.tables import Instant, metadata

__all__ = ["clips", "health", "metadata", "participants", "releases", "robots", "runs", "stages"]

_IMPERSONAL = {"erasure": "kept: it is about no person"}
_ERASED = {"erasure": "erased"}

robots = Table(
    "robots",
    metadata,
    Column("name", String, primary_key=True),
    Column("subject", String, nullable=False, index=True),
    Column("certificate", Text, nullable=False),
    Column("version", Integer),  # that it is assigned
    info={"erasure": "kept: the robot stays enrolled, and goes on getting releases"},
)

clips = Table(
    "clips",
    metadata,
    Column("sha256", String, primary_key=True),
    Column("robot", String, ForeignKey("robots.name"), nullable=False, index=True),
    Column("day", Date, nullable=False),
    Column("fit", JSON(none_as_null=True)),
    info=_ERASED,
)

health = Table(
    "health",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("day", Date, primary_key=True),
    Column("policy_sha256", String, primary_key=True),
    Column("episodes", Integer, nullable=False),
    Column("successes", Integer, nullable=False),
    Column("falls", Integer, nullable=False),
    info=_ERASED,
)

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("ended", Instant, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("privacy", JSON(none_as_null=True)),
    Column("history", JSON, nullable=False),
    Column("policy_sha256", String),  # none if the run failed
    info=_IMPERSONAL,
)

participants = Table(
    "participants",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    info={"erasure": "kept: it says which policies a robot's data reached, and still does"},
)

releases = Table(
    "releases",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("manifest", JSON, nullable=False),
    Column("validation", JSON(none_as_null=True)),
    info=_IMPERSONAL,
)

stages = Table(
    "rollout_stages",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("version", Integer, ForeignKey("releases.version"), nullable=False),
    Column("stage", String, nullable=False),
    Column("time", Instant, nullable=False),
    Column("robots", Integer, nullable=False),
    Column("reason", Text, nullable=False),
    info=_IMPERSONAL,
)
