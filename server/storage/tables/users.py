"""Who may use the console."""

from sqlalchemy import JSON, Column, ForeignKey, String, Table, Text

from covey.compliance.tables import Instant, metadata

_STAFF = {"erasure": "kept: it is about the controller's staff, and goes when a user is removed"}

users = Table(
    "users",
    metadata,
    Column("name", String, primary_key=True),
    Column("roles", JSON, nullable=False),
    Column("password", Text),  # Argon2id, in PHC form
    Column("identity", Text, unique=True),  # at the OIDC provider, from the first sign-in on
    info=_STAFF,
)

credentials = Table(
    "credentials",
    metadata,
    Column("sha256", String, primary_key=True),  # of the secret
    Column("kind", String, nullable=False),  # session, link or token
    Column("holder", String, ForeignKey("users.name", ondelete="CASCADE"), nullable=False),
    Column("label", String, nullable=False),
    Column("scopes", JSON, nullable=False),
    Column("expires", Instant, nullable=False),
    info=_STAFF,
)
