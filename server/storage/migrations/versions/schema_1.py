"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Date,
    DateTime,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    String,
    Text,
    UniqueConstraint,
)

revision = "1"
down_revision = None


def _key(name: str, *kind: Any, **options: Any) -> Column[Any]:
    return Column(name, *kind, primary_key=True, **options)


def _required(name: str, *kind: Any, **options: Any) -> Column[Any]:
    return Column(name, *kind, nullable=False, **options)


def upgrade() -> None:
    op.create_table(
        "alerts",
        _key("id", Integer),
        _required("time", DateTime),
        _required("kind", String),
        _required("text", Text),
        Column("once", String, unique=True),
        Column("due", DateTime, index=True),
        _required("attempts", Integer),
        Column("delivered", DateTime),
        Column("problem", Text),
    )
    op.create_table(
        "consent_remarks",
        _key("record", String),
        _required("subject", String, index=True),
        Column("by", Text),
        Column("note", Text),
    )
    op.create_table(
        "consents",
        _key("number", Integer),
        _required("id", String, unique=True),
        _required("subject", String, index=True),
        _required("act", String, index=True),
        Column("purpose", String),
        Column("reason", String),
        _required("decided", DateTime),
        _required("entered", DateTime),
        _required("since", DateTime),
        Column("until", DateTime),
        Column("notice", String),
        _required("method", String),
        Column("proof", Text),
        _required("entry", Integer),
    )
    op.create_table(
        "datasets",
        _key("id", Integer),
        _required("name", String),
        _required("version", Integer),
        _required("created", DateTime),
        _required("digest", String),
        _required("built_with", Integer),
        UniqueConstraint("name", "version"),
    )
    op.create_table(
        "disclosures",
        _key("id", Integer),
        _required("recipient", String),
        _required("time", DateTime),
        _required("robot", String, index=True),
        _required("day", Date),
        _required("clips", Integer),
    )
    op.create_table("drafts", _key("id", Integer), _required("json", Text))
    op.create_table(
        "holdings", _key("name", String), _required("bytes", Integer), _required("cold", Boolean)
    )
    op.create_table(
        "holds", _key("id", String), Column("released", Date), _required("record", Text)
    )
    op.create_table(
        "invitations",
        _key("robot", String),
        _required("key", Text),
        _required("expires", DateTime),
        Column("placement", JSON),
        Column("used_by", Text),
    )
    op.create_table(
        "ledger_entries",
        _key("position", Integer, autoincrement=False),
        _required("leaf", Text),
        _required("kind", String),
        _required("nodes", LargeBinary),
        _required("signature", LargeBinary),
        Column("subject", String, index=True),
        Column("salt", LargeBinary),
        Column("body", Text),
        Index("ix_ledger_entries_kind", "kind", "position"),
    )
    op.create_table(
        "notices",
        _key("number", Integer),
        _required("version", String, unique=True),
        _required("language", String),
        _required("text", Text),
        _required("sha256", String),
        _required("added", DateTime),
    )
    op.create_table(
        "policy_sources", _key("policy_sha256", String), _key("robot", String), _key("day", Date)
    )
    op.create_table(
        "releases",
        _key("version", Integer, autoincrement=False),
        _required("manifest", JSON),
        _required("selection", JSON),
        Column("validation", JSON),
        Column("revoked", Text),
    )
    op.create_table(
        "requests",
        _key("id", String),
        _required("kind", String),
        _required("subject", String, index=True),
        _required("due", Date),
        Column("closed", Date, index=True),
        _required("record", Text),
    )
    op.create_table(
        "robots",
        _key("name", String),
        _required("certificate", Text),
        _required("tls_key", Text, unique=True),
        _required("expires", DateTime),
        _required("isolated", Boolean),
        Column("version", Integer),
        Column("assignment", LargeBinary),
        _required("assignments", Integer),
    )
    op.create_table(
        "shifts",
        _key("subject", String),
        _key("robot", String),
        _key("since", DateTime),
        _key("until", DateTime),
    )
    op.create_table(
        "signed_roles",
        _key("role", String),
        _key("version", Integer, autoincrement=False),
        _required("json", Text),
    )
    op.create_table("sweep_marks", _key("name", String), _required("time", DateTime))
    op.create_table(
        "users",
        _key("name", String),
        _required("roles", JSON),
        Column("password", Text),
        Column("identity", Text, unique=True),
    )
    op.create_table(
        "validations",
        _key("id", Integer),
        _required("policy_sha256", String, index=True),
        _required("day", Date),
        _required("selection", JSON),
        _required("validation", JSON),
    )
    op.create_table("withdrawals_heard", _key("robot", String), _required("withdrawal", String))
    op.create_table(
        "certificates",
        _key("id", Integer),
        _required("request", String, ForeignKey("requests.id", ondelete="CASCADE")),
        _required("final", Boolean),
        _required("document", Text),
    )
    op.create_table(
        "check_ins",
        _key("robot", String, ForeignKey("robots.name")),
        _required("time", DateTime),
        _required("ready", Boolean),
        Column("hindrance", String),
        Column("budget_tenths", Integer),
        _required("ready_hours", JSON),
    )
    op.create_table(
        "clips",
        _key("robot", String, ForeignKey("robots.name")),
        _key("sha256", String),
        _required("day", Date),
        _required("spoken", Boolean),
        _required("restricted", Boolean),
    )
    op.create_table(
        "credentials",
        _key("sha256", String),
        _required("kind", String),
        _required("holder", String, ForeignKey("users.name", ondelete="CASCADE")),
        _required("label", String),
        _required("scopes", JSON),
        _required("expires", DateTime),
    )
    op.create_table(
        "dataset_parts",
        _key("dataset", Integer, ForeignKey("datasets.id")),
        _key("robot", String),
        _key("sha256", String),
        _required("day", Date),
        _required("holding", String, ForeignKey("holdings.name", ondelete="CASCADE"), index=True),
        _required("steps", Integer),
    )
    op.create_table(
        "health",
        _key("robot", String, ForeignKey("robots.name")),
        _key("day", Date, index=True),
        _key("policy_sha256", String),
        _required("episodes", Integer),
        _required("successes", Integer),
        _required("falls", Integer),
        _required("interventions", Integer),
        Column("energy_j", Float),
        _required("failures", JSON),
        Column("shadow", JSON),
    )
    op.create_table(
        "holding_sources",
        _key("holding", String, ForeignKey("holdings.name", ondelete="CASCADE")),
        _key("robot", String),
        _key("sha256", String, index=True),
    )
    op.create_table(
        "incidents",
        _key("robot", String, ForeignKey("robots.name")),
        _key("day", Date),
        _key("policy_sha256", String),
        _key("kind", String),
        _required("time", DateTime, index=True),
    )
    op.create_table(
        "request_robots",
        _key("robot", String),
        _key("request", String, ForeignKey("requests.id", ondelete="CASCADE")),
    )
    op.create_table(
        "rollouts",
        _key("id", Integer, autoincrement=False),
        _required("version", Integer, ForeignKey("releases.version")),
        _required("began", DateTime),
        _required("sites", JSON),
        _required("shadow_only", Boolean),
        _required("rules", JSON),
    )
    op.create_table(
        "runs",
        _key("id", Integer),
        _required("created", DateTime),
        _required("kind", String),
        _required("scheduled", Boolean),
        _required("state", String),
        _required("note", Text),
        _required("selection", JSON),
        _required("settings", JSON),
        _required("parent", Integer, ForeignKey("releases.version")),
        Column("start", Integer, ForeignKey("runs.id")),
        Column("left_out", JSON),
        Column("privacy", JSON),
        Column("checkpoint", JSON),
        Column("policy_sha256", String),
        Column("validation", JSON),
    )
    op.create_table(
        "ties",
        _key("id", Integer),
        _required("robot", String, ForeignKey("robots.name"), index=True),
        _required("kind", String),
        _required("name", String, index=True),
        Column("since", DateTime),
        Column("until", DateTime),
    )
    op.create_table(
        "participants",
        _key("run", Integer, ForeignKey("runs.id")),
        _key("robot", String, ForeignKey("robots.name")),
    )
    op.create_table(
        "rollout_acts",
        _key("id", Integer),
        _required("rollout", Integer, ForeignKey("rollouts.id")),
        _required("stage", String),
        _required("kind", String),
        _required("time", DateTime),
        Column("by", Text),
        _required("reason", Text),
        _required("waived", JSON),
        _required("in_advance", Boolean),
    )
    op.create_table(
        "rollout_stages",
        _key("id", Integer),
        _required("rollout", Integer, ForeignKey("rollouts.id")),
        _required("version", Integer, ForeignKey("releases.version")),
        _required("stage", String),
        _required("time", DateTime),
        _required("robots", Integer),
        _required("reason", Text),
        _required("sites", JSON),
    )
    op.create_table(
        "run_arrays", _key("run", Integer, ForeignKey("runs.id")), _required("arrays", LargeBinary)
    )
    op.create_table(
        "rollout_looks",
        _key("step", Integer, ForeignKey("rollout_stages.id")),
        _key("number", Integer),
        _required("time", DateTime),
        _required("finding", JSON),
    )
    op.create_table(
        "rollout_members",
        _key("step", Integer, ForeignKey("rollout_stages.id")),
        _key("robot", String, ForeignKey("robots.name")),
        _required("day", Date),
        _required("trying", Boolean),
    )
