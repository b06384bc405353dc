"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Date,
    DateTime,
    ForeignKey,
    Integer,
    LargeBinary,
    String,
    Text,
)

revision = "1"
down_revision = None


def _key(name: str, *kind: Any, **options: Any) -> Column[Any]:
    return Column(name, *kind, primary_key=True, **options)


def _required(name: str, *kind: Any, **options: Any) -> Column[Any]:
    return Column(name, *kind, nullable=False, **options)


def upgrade() -> None:
    op.create_table(
        "consents",
        _key("id", Integer),
        _required("subject", String, index=True),
        _required("purpose", String),
        _required("granted", Boolean),
        _required("time", DateTime),
    )
    op.create_table(
        "erasures",
        _key("id", String),
        _required("subject", String),
        _required("law", String),
        _required("received", Date),
        _required("due", Date),
        Column("swept", DateTime),
        Column("completed", DateTime),
    )
    op.create_table(
        "erasure_receipts",
        _key("erasure", String, ForeignKey("erasures.id")),
        _key("robot", String),
        Column("signature", LargeBinary),
    )
    op.create_table(
        "ledger_entries",
        _key("position", Integer, autoincrement=False),
        _required("leaf", Text),
        Column("subject", String, index=True),
        Column("salt", LargeBinary),
        Column("body", Text),
    )
    op.create_table(
        "ledger_checkpoints",
        _key("size", Integer, autoincrement=False),
        _required("note", Text),
        _required("peaks", LargeBinary),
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
        "ties",
        _key("id", Integer),
        _required("robot", String, ForeignKey("robots.name"), index=True),
        _required("kind", String),
        _required("name", String, index=True),
        Column("since", DateTime),
        Column("until", DateTime),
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
        "check_ins",
        _key("robot", String, ForeignKey("robots.name")),
        _required("time", DateTime),
        _required("ready", Boolean),
        Column("hindrance", String),
        _required("ready_hours", JSON),
    )
    op.create_table(
        "clips",
        _key("robot", String, ForeignKey("robots.name")),
        _key("sha256", String),
        _required("day", Date),
        Column("fit", JSON),
    )
    op.create_table(
        "health",
        _key("robot", String, ForeignKey("robots.name")),
        _key("day", Date),
        _key("policy_sha256", String),
        _required("episodes", Integer),
        _required("successes", Integer),
        _required("falls", Integer),
    )
    op.create_table(
        "releases",
        _key("version", Integer, autoincrement=False),
        _required("manifest", JSON),
        _required("selection", JSON),
        Column("validation", JSON),
    )
    op.create_table(
        "runs",
        _key("id", Integer),
        _required("created", DateTime),
        _required("scheduled", Boolean),
        _required("state", String),
        _required("note", Text),
        _required("selection", JSON),
        _required("settings", JSON),
        _required("parent", Integer, ForeignKey("releases.version")),
        Column("privacy", JSON),
        Column("checkpoint", JSON),
        Column("policy_sha256", String),
        Column("validation", JSON),
    )
    op.create_table(
        "run_arrays",
        _key("run", Integer, ForeignKey("runs.id")),
        _required("arrays", LargeBinary),
    )
    op.create_table(
        "participants",
        _key("run", Integer, ForeignKey("runs.id")),
        _key("robot", String, ForeignKey("robots.name")),
    )
    op.create_table(
        "rollout_stages",
        _key("id", Integer),
        _required("version", Integer, ForeignKey("releases.version")),
        _required("stage", String),
        _required("time", DateTime),
        _required("robots", Integer),
        _required("reason", Text),
    )
