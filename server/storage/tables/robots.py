"""Who is enrolled, and where."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Integer,
    LargeBinary,
    String,
    Table,
    Text,
)

from covey.compliance.tables import Instant, metadata
from covey.compliance.tables.sealed import SealedJSON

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
    Column("protocol", Integer),  # of its last check-in
    Column("dismissal", String),  # revoked or retired; it is then isolated too
    Column("wipe", Text),  # its latest order to erase everything, as JSON
    info={"erasure": "kept: the robot stays enrolled, and goes on getting releases"},
)

invitations = Table(
    "invitations",
    metadata,
    Column("robot", String, primary_key=True),
    Column("key", Text, nullable=False),
    Column("expires", Instant, nullable=False),
    Column("placement", SealedJSON),  # until it is used
    Column("used_by", Text),
    Column("lapse", String),  # why it ended unused
    info={"erasure": "erased, if it names the subject"},
)

folders = Table(
    "robot_folders",
    metadata,
    Column("robot", String, primary_key=True),
    Column("tls_key", Text, nullable=False),
    Column("charges", Integer, nullable=False),
    Column("start", String),
    Column("displaced", JSON, nullable=False),
    Column("copied", Boolean, nullable=False),
    Column("faults", JSON, nullable=False),
    info={"erasure": "kept: or a copy of the robot's directory could spend its budget again"},
)

check_ins = Table(
    "check_ins",
    metadata,
    Column("robot", String, ForeignKey("robots.name"), primary_key=True),
    Column("time", Instant, nullable=False),
    Column("ready", Boolean, nullable=False),
    Column("hindrance", String),
    Column("budget_tenths", Integer),
    Column("epsilon_left", Float),
    Column("ready_hours", SealedJSON, nullable=False),  # by day, one bit for each hour in UTC
    info={"erasure": "erased"},
)
