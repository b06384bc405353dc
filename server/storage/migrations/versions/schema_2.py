"""The second schema. It adds to the first, corrects what runs spent, and encrypts personal data."""

import math
from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Date, Float, ForeignKey, Integer, String, Text
from sqlalchemy.sql import column, table

from covey.privacy.dp.accounting import affordable_cost, epsilon_for, rounded_up
from covey.server.storage.migrations.sealing import seal_everything

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _robot_protocol()
    _robot_lifecycle()
    _robot_folders()
    _spellings()
    _days_of_clips()
    _public_datasets()
    _jobs()
    _epsilon()
    seal_everything()  # last


def _epsilon() -> None:
    op.add_column("check_ins", Column("epsilon_left", Float))
    # The first release stored what a run had planned to spend, even if it stopped early.
    runs = table("runs", column("id"), column("checkpoint", JSON), column("privacy", JSON))
    for row in op.get_bind().execute(runs.select()).all():
        cohorts = row.checkpoint["cohorts"] if row.checkpoint else []
        if spends := [_spend(cohort) for cohort in cohorts if cohort["plan"]["guarantee"]]:
            largest = max(spends, key=lambda spend: spend["releases"])
            op.get_bind().execute(runs.update().where(runs.c.id == row.id).values(privacy=largest))


def _spend(cohort: dict[str, Any]) -> dict[str, Any]:
    """What the sums that were asked of a cohort spent, by the rules of the first release."""
    plan, guarantee = cohort["plan"], cohort["plan"]["guarantee"]
    sums = plan["surveys"] + plan["rounds"] + (plan["held_out"] > 0)
    further_steps = plan["local"]["steps"] - 1 if plan["clip"] == "episode" else 0
    rounds_asked = min(max(cohort["asked"] - plan["surveys"], 0), plan["rounds"])
    planned = sums + plan["rounds"] * further_steps
    releases = min(cohort["asked"], sums) + rounds_asked * further_steps
    epsilon, delta = guarantee["epsilon"], guarantee["delta"] * (1 - 1e-3)
    cost = affordable_cost(epsilon, delta)
    if releases < planned:
        part = rounded_up(epsilon_for(cost * releases / planned, delta))
        epsilon = min(max(part, 1e-3), epsilon) if releases else 0.0
    return {name: guarantee[name] for name in ("mode", "unit", "delta")} | {
        "epsilon": epsilon,
        "noise_multiplier": math.sqrt(planned / cost),
        "releases": releases,
        "sample_rate": 1.0,
    }


def _jobs() -> None:
    op.add_column("runs", Column("purpose", String, nullable=False, server_default="train"))
    op.add_column("runs", Column("findings", JSON))


def _public_datasets() -> None:
    op.create_table(
        "public_episodes",
        Column("id", String, primary_key=True),
        Column(
            "holding",
            String,
            ForeignKey("holdings.name", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        Column("dataset", String, nullable=False),
        Column("number", Integer, nullable=False),
        Column("steps", Integer, nullable=False),
        Column("test", Boolean, nullable=False),
        Column("added", Date, nullable=False),
        Column("subjects", JSON, nullable=False),
    )
    op.create_table(
        "policy_episodes",
        Column("policy_sha256", String, primary_key=True),
        Column("episode", String, primary_key=True),
        Column("role", String, primary_key=True),
    )
    op.create_table(
        "policy_subjects",
        Column("subject", String, primary_key=True),
        Column("policy_sha256", String, primary_key=True),
        Column("role", String, primary_key=True),
    )


def _spellings() -> None:
    op.create_table(
        "subject_spellings",
        Column("subject", String, primary_key=True),
        Column("merged_into", String),
    )


def _days_of_clips() -> None:
    """The first release gave a clip the day on which its log began, so its true day is unknown."""
    op.add_column("clips", Column("covers", Date, nullable=False, server_default="1970-01-01"))
    op.execute("UPDATE disclosures SET day = '1970-01-01'")
    op.execute(
        "DELETE FROM policy_sources WHERE EXISTS (SELECT 1 FROM policy_sources AS other "
        "WHERE other.policy_sha256 = policy_sources.policy_sha256 "
        "AND other.robot = policy_sources.robot AND other.day < policy_sources.day)"
    )
    op.execute("UPDATE policy_sources SET day = '1970-01-01'")


def _robot_lifecycle() -> None:
    op.add_column("robots", Column("dismissal", String))
    op.add_column("robots", Column("wipe", Text))
    op.add_column("invitations", Column("lapse", String))


def _robot_folders() -> None:
    op.create_table(
        "robot_folders",
        Column("robot", String, primary_key=True),
        Column("tls_key", Text, nullable=False),
        Column("charges", Integer, nullable=False),
        Column("start", String),
        Column("displaced", JSON, nullable=False),
        Column("copied", Boolean, nullable=False),
        Column("faults", JSON, nullable=False),
    )


def _robot_protocol() -> None:
    op.add_column("releases", Column("protocol", Integer, nullable=False, server_default="1"))
    op.add_column("robots", Column("protocol", Integer))
    # Whatever checked in with the first release of the server ran the first release itself.
    op.execute("UPDATE robots SET protocol = 1 WHERE name IN (SELECT robot FROM check_ins)")
