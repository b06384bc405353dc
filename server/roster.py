"""Which robots the fleet has, and whose they are."""

from sqlalchemy import Connection, select

from covey.compliance import consent
from covey.core.consent import Purpose
from covey.server.tables import robots


def robots_of(connection: Connection, subject: str) -> list[str]:
    return list(connection.scalars(select(robots.c.name).filter_by(subject=subject)))


def owner_of(connection: Connection, robot: str) -> str:
    return str(connection.execute(select(robots.c.subject).filter_by(name=robot)).scalar_one())


def consenting_robots(connection: Connection, purpose: Purpose) -> list[str]:
    subjects = consent.consenting(connection, purpose)
    rows = connection.execute(select(robots.c.name, robots.c.subject).order_by(robots.c.name))
    return [row.name for row in rows if row.subject in subjects]
