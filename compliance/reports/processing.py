"""The record of processing of GDPR Article 30, made from the fleet's settings and tables."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Literal

from sqlalchemy import select

from covey.compliance.consent import notices
from covey.compliance.reports.activities import Activity, activities
from covey.compliance.reports.controller import DataController
from covey.compliance.reports.deployment import Deployment, ReportSource
from covey.compliance.tables.erasure import disclosures
from covey.core.pages import templates
from covey.core.protocol import declared
from covey.core.values import Value

_SUBJECTS = (
    "owners and users of robots",
    "teleoperators",
    "people who made the demonstrations in public datasets",
    "visitors and others near a robot, whom an owner's consent does not cover",
)


class StorageLocation(Value):
    name: str
    columns: tuple[str, ...] = ()
    on_erasure: str


class ProcessingRecord(Value):
    format: Literal[1] = 1
    fleet: str
    made: date
    controller: DataController
    subjects: tuple[str, ...] = _SUBJECTS
    activities: tuple[Activity, ...]
    without_consent: tuple[str, ...]
    exported_to: tuple[str, ...]  # who has been given clips, or what is made from them
    notices: dict[str, str]  # each version's SHA-256
    security: tuple[str, ...]
    tables: tuple[StorageLocation, ...]
    files: tuple[StorageLocation, ...]
    incomplete: tuple[str, ...]  # the settings that it lacks


def record(fleet: ReportSource, *, personal: bool = True) -> ProcessingRecord:
    """A recipient of an export may be a person, so without `personal` each has only a number."""
    deployment = fleet.deployment
    with fleet.reading() as connection:
        recipients = sorted(connection.scalars(select(disclosures.c.recipient).distinct()))
        versions = {name: notice.sha256 for name, notice in notices.listed(connection).items()}
        public_episodes = fleet.public_subjects(connection)
    return ProcessingRecord(
        fleet=deployment.name,
        made=fleet.clock.now().date(),
        controller=deployment.controller,
        activities=tuple(activities(deployment).values()),
        without_consent=(
            *(f"From each robot: {text}" for text in declared.leaving(None)),
            "Which subjects each robot has",
            "The evidence of consent, and of its withdrawal or restriction, which is kept",
            f"The record of a request, for {deployment.requests_months} months after it is closed",
            _public_datasets(public_episodes),
        ),
        exported_to=tuple(
            recipient if personal else f"recipient {number}"
            for number, recipient in enumerate(recipients, 1)
        ),
        notices=versions,
        security=_security(deployment),
        tables=tuple(
            StorageLocation(
                name=table.name,
                columns=tuple(table.columns.keys()),
                on_erasure=table.info["erasure"],
            )
            for table in sorted(deployment.tables, key=str)
        ),
        files=tuple(
            StorageLocation(name=name, on_erasure=rule)
            for name, rule in sorted(deployment.files.items())
        ),
        incomplete=tuple(deployment.controller.missing()),
    )


def html(record: ProcessingRecord) -> str:
    """One page, with no script and nothing to fetch."""
    return templates.render(Path(__file__).with_suffix(".html"), {"record": record})


def _public_datasets(episodes: Sequence[Sequence[str]]) -> str:
    """Only counts, for a dataset's name may say whose it is."""
    subjects = {subject for names in episodes for subject in names}
    return (
        f"Public datasets (now {len(episodes)} episodes, of {len(subjects)} named subjects): "
        "demonstrations that the controller added, to fit, limit and test policies without "
        "differential privacy. They stay until they are removed or erased, or a subject's consent "
        "to train ends"
    )


def _security(deployment: Deployment) -> tuple[str, ...]:
    return (
        "Robots and the server prove who they are by mutual TLS.",
        "All that leaves a robot passes one check of consent, and is logged for its owner.",
        "Clips are redacted on the robot. They are not anonymous.",
        "Each clip and public episode is encrypted under a key of its own, which erasure destroys.",
        "Each robot declines training that is less private than its own floor allows.",
        "Consent, uploads, exports and erasures enter a signed ledger.",
        f"Tables are in {'PostgreSQL' if deployment.uses_postgresql else 'SQLite'}, and clips in "
        f"{'an object store' if deployment.uses_object_store else 'the fleet directory'}. "
        "Covey does not encrypt the tables, or the logs on a robot.",
        "The vault of keys and withdrawals has "
        f"{'a' if deployment.has_vault_mirror else 'no'} mirror.",
    )
