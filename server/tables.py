"""The fleet's tables. A change here needs a migration, and each says what erasure does to it."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Date,
    ForeignKey,
    Integer,
    LargeBinary,
    String,
    Table,
    Text,
)

from covey.compliance.tables import Instant, metadata

_IMPERSONAL = {"erasure": "kept: it is about no person"}
_ERASED = {"erasure": "erased"}

robots = Table(
    "robots",
    metadata,
    Column("name", String, primary_key=True),
    Column("certificate", Text, nullable=False),
    Column("tls_key", Text, nullable=False, unique=True),
    Column("expires", Instant, nullable=False),
    Column("isolated", Boolean, nullable=False),
    Column("version", Integer),  # that it is assigned
    Column("assignment", LargeBinary),
    Column("assignments", Integer, nullable=False),  # a count, for TUF's versions
    info={"erasure": "kept: the robot stays enrolled, and goes on getting releases"},
)

ties = Table(
    "ties",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("robot", String, ForeignKey("robots.name"), nullable=False, index=True),
    Column("kind", String, nullable=False),  # site, hardware or subject
    Column("name", String, nullable=False, index=True),
    Column("since", Instant),  # none from before enrolment
    Column("until", Instant),
    info={"erasure": "kept: it says whose consent applied, and where a later request must look"},
)

invitations = Table(
    "invitations",
    metadata,
    Column("robot", String, primary_key=True),
    Column("key", Text, nullable=False),
    Column("expires", Instant, nullable=False),
    Column("placement", JSON(none_as_null=True)),  # until it is used
    Column("used_by", Text),
    info={"erasure": "erased, if it names the subject"},
)

check_ins = Table(
    "check_ins",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("time", Instant, nullable=False),
    Column("ready", Boolean, nullable=False),
    Column("hindrance", String),
    Column("ready_hours", JSON, nullable=False),  # by day, one bit for each hour in UTC
    info=_ERASED,
)

clips = Table(
    "clips",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("sha256", String, primary_key=True),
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
    Column("created", Instant, nullable=False),
    Column("scheduled", Boolean, nullable=False),
    Column("state", String, nullable=False),
    Column("note", Text, nullable=False),
    Column("selection", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("parent", Integer, ForeignKey("releases.version"), nullable=False),
    Column("privacy", JSON(none_as_null=True)),
    Column("checkpoint", JSON(none_as_null=True)),
    Column("policy_sha256", String),
    Column("validation", JSON(none_as_null=True)),
    info={"erasure": "kept: it holds what was released under the privacy plan, and who took part"},
)

run_arrays = Table(
    "run_arrays",
    metadata,
    Column("run", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("arrays", LargeBinary, nullable=False),  # of its checkpoint, as .npz
    info={"erasure": "kept: erasure is not unlearning"},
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
    Column("selection", JSON, nullable=False),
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
