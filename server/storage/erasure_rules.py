"""What erasure does to each table, kind of object, and file or folder of a fleet directory."""

from collections.abc import Iterable
from datetime import date
from functools import cache
from typing import Literal, TypeAlias

from sqlalchemy import Table

from covey.server.storage.ownership import CLAIM, RESTORING, UNPACKING
from covey.server.storage.schema import schema

Rule: TypeAlias = Literal["kept", "own", "subject", "clip", "day", "robot", "parent"]

OWN_ERASERS = "ledger_entries", "clips", "holdings", "holding_sources", "invitations", "check_ins"

STRAYS, BACKUP_KEYS = "stray objects and keys", "keys of backups"
UPKEEP = STRAYS, BACKUP_KEYS, "pages of the database"  # requests from Covey 0.1.0 have the last

PUBLIC = "public-episodes"
OBJECT_KINDS = {
    "findings": "what was found in clips",
    "datasets": "parts of datasets",
    "dossiers": "dossiers",
    "clips": "clips",
    PUBLIC: "public episodes",
}

FLEET_FILES = {
    **dict.fromkeys((*OBJECT_KINDS, "cold"), "erased: with the clips that they come from"),
    PUBLIC: "erased: each episode with any of its subjects",
    "uploads": "erased",
    "scratch": "erased: what names a subject lasts as long as its upload or download",
    "vault": "erased: the keys of erased data. The records of requests and holds stay",
    "fleet.db": "erased: table by table, with the keys to the erased rows",
    "fleet.db-journal": "erased: it lasts as long as a transaction",
    "policies": "kept: erasure is not unlearning",
    "repository": "kept: erasure is not unlearning",
    **dict.fromkeys(
        (
            "fleet.toml",
            "contract.json",
            "simulated",
            "scenarios",
            "public-observations.parquet",
            "keys",
            "offline-keys",
            "serve.lock",
            "sweep.lock",
            "writers.lock",
            "claims.lock",
            RESTORING,
            UNPACKING,
            CLAIM,
        ),
        "kept: it is about no person",
    ),
}


def rule_for(table: Table) -> Rule:
    """Raises `LookupError` for a table that erasure could not deal with."""
    declared, columns = table.info.get("erasure", ""), set(table.columns.keys())
    if declared.startswith("kept: "):
        return "kept"
    if declared.startswith("erased"):
        if table.name in OWN_ERASERS:
            return "own"
        if "subject" in columns:
            return "subject"
        parents = (key.column.table for key in table.foreign_keys if key.ondelete == "CASCADE")
        if any(parent.info.get("erasure", "").startswith("erased") for parent in parents):
            return "parent"
        if "robot" in columns:
            return "clip" if "sha256" in columns else "day" if "day" in columns else "robot"
    raise LookupError(f"the table {table.name} has no rule for erasure")


@cache
def tables(*rules: Rule) -> tuple[Table, ...]:
    """Those that refer to others come first."""
    return tuple(table for table in reversed(schema().sorted_tables) if rule_for(table) in rules)


def report_key(robot: str, day: date) -> str:
    """The key in the vault to the figures of a robot's health reports of that day."""
    return f"reports/{robot}/{day}"


def day_keys(robot: str, days: Iterable[date | None]) -> list[str]:
    """Backups seal a robot's rows under these keys of the vault."""
    return [f"days/{robot}/{day or 'any'}" for day in days]
