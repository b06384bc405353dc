"""Rollouts, and the reports that judge them."""

from sqlalchemy import JSON, Boolean, Column, Date, ForeignKey, Integer, String, Table, Text

from covey.compliance.tables import Instant, metadata
from covey.compliance.tables.sealed import SealedJSON

health = Table(
    "health",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("day", Date, primary_key=True, index=True),
    Column("policy_sha256", String, primary_key=True),
    Column("figures", SealedJSON),  # under a key of the robot's day
    info={"erasure": "erased"},
)

incidents = Table(
    "incidents",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("day", Date, primary_key=True),
    Column("policy_sha256", String, primary_key=True),
    Column("kind", String, primary_key=True),
    Column("time", Instant, nullable=False, index=True),  # when it last arrived
    info={"erasure": "erased"},
)

rollouts = Table(
    "rollouts",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("version", Integer, ForeignKey("releases.version"), nullable=False),
    Column("began", Instant, nullable=False),
    Column("sites", JSON, nullable=False),  # empty for all of the release's
    Column("shadow_only", Boolean, nullable=False),
    Column("rules", JSON, nullable=False),
    info={"erasure": "kept: it is about no person"},
)

stages = Table(
    "rollout_stages",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("rollout", Integer, ForeignKey("rollouts.id"), nullable=False),
    Column("version", Integer, ForeignKey("releases.version"), nullable=False),
    Column("stage", String, nullable=False),
    Column("time", Instant, nullable=False),
    Column("robots", Integer, nullable=False),
    Column("reason", Text, nullable=False),
    Column("sites", JSON, nullable=False),  # of a rollback that leaves the others
    info={"erasure": "kept: it holds only means over robots that it does not name"},
)

members = Table(
    "rollout_members",
    metadata,
    Column("step", Integer, ForeignKey("rollout_stages.id"), primary_key=True),
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("day", Date, nullable=False),
    Column("trying", Boolean, nullable=False),  # or it is a control
    info={"erasure": "erased"},
)

interim_analyses = Table(
    "rollout_looks",
    metadata,
    Column("step", Integer, ForeignKey("rollout_stages.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("time", Instant, nullable=False),
    Column("finding", JSON, nullable=False),
    info={"erasure": "kept: it holds only means over robots that it does not name"},
)

acts = Table(
    "rollout_acts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("rollout", Integer, ForeignKey("rollouts.id"), nullable=False),
    Column("stage", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("time", Instant, nullable=False),
    Column("by", Text),
    Column("reason", Text, nullable=False),
    Column("waived", JSON, nullable=False),
    Column("in_advance", Boolean, nullable=False),
    info={"erasure": "kept: it records what the fleet's staff decided"},
)
