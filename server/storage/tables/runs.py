"""Runs: federated training, refinement in simulation, evaluations and other jobs."""

from sqlalchemy import JSON, Boolean, Column, ForeignKey, Integer, String, Table, Text

from covey.compliance.tables import Instant, metadata
from covey.compliance.tables.sealed import SealedBytes

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("created", Instant, nullable=False),
    Column("kind", String, nullable=False, default="federated"),
    Column("scheduled", Boolean, nullable=False),
    Column("state", String, nullable=False),
    Column("note", Text, nullable=False),
    Column("selection", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("parent", Integer, ForeignKey("releases.version"), nullable=False),
    Column("start", Integer, ForeignKey("runs.id")),
    Column("left_out", JSON(none_as_null=True)),
    Column("privacy", JSON(none_as_null=True)),
    Column("checkpoint", JSON(none_as_null=True)),
    Column("policy_sha256", String),
    Column("validation", JSON(none_as_null=True)),
    Column("purpose", String, nullable=False, server_default="train"),
    Column("findings", JSON(none_as_null=True)),
    info={"erasure": "kept: it holds what was released under the privacy plan, and who took part"},
)

run_arrays = Table(
    "run_arrays",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("arrays", SealedBytes, nullable=False),  # of its checkpoint, as .npz
    info={"erasure": "kept: erasure is not unlearning"},
)

participants = Table(
    "participants",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    info={"erasure": "kept: it says which policies a robot's data reached, and still does"},
)
