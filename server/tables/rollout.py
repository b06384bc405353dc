"""Rollouts, and the reports that judge them."""

from sqlalchemy import Column, Date, ForeignKey, Integer, String, Table, Text

from covey.compliance.tables import Instant, metadata

health = Table(
    "health",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("day", Date, primary_key=True),
    Column("policy_sha256", String, primary_key=True),
    Column("episodes", Integer, nullable=False),
    Column("successes", Integer, nullable=False),
    Column("falls", Integer, nullable=False),
    info={"erasure": "erased"},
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
    info={"erasure": "kept: it is about no person"},
)
