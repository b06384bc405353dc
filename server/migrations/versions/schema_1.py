"""The first schema."""

from alembic import op

from covey.server.schema import schema

revision = "1"
down_revision = None


def upgrade() -> None:
    schema().create_all(op.get_bind())
