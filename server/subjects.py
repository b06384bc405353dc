"""Record and read what data subjects consent to.

For example:

    subjects.grant(fleet, "ada", [Purpose.RECORD, Purpose.TRAIN])
    subjects.withdraw(fleet, "ada", [Purpose.TRAIN])
    subjects.standing(fleet, "ada").purposes  # (Purpose.RECORD,)
"""

from collections.abc import Iterable, Sequence
from datetime import datetime

from covey.compliance.consent import decisions, notices
from covey.compliance.consent.decisions import PLAIN, Terms
from covey.compliance.consent.standing import ConsentStanding, standing_of
from covey.compliance.requests import spellings, subject_requests
from covey.compliance.tables.sealed import subject_key
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes, sync_everything
from covey.server.fleet import Fleet
from covey.server.storage.turns import in_turns

_MANY_KEYS = 50


def grant(
    fleet: Fleet, subject: str, purposes: Sequence[Purpose], terms: Terms = PLAIN
) -> ConsentStanding:
    """Record a subject's consent to `purposes`, and return their standing.

    `terms` say how it was given, until when, and under which notice (by default the newest). Raises
    `InputError` for an unknown subject or notice, or an end that has passed, and `RefusedError`
    while the subject's erasure is open.

        grant(fleet, "ada", [Purpose.RECORD, Purpose.TRAIN])
    """
    with fleet.transaction() as ledger:
        subject = spellings.find(ledger.connection, subject)
        versions = list(notices.listed(ledger.connection))
        if fault := notices.fault(versions, terms.notice):
            raise InputError(fault)
        if erasure := subject_requests.open_erasure(ledger.connection, subject):
            raise RefusedError(
                f"their erasure {erasure.id} is {erasure.status}; "
                "record new consent once it is complete"
            )
        if versions and not terms.notice:
            terms = terms.model_copy(update={"notice": versions[-1]})
        decisions.grant(ledger, subject, *purposes, terms=terms)
    return standing(fleet, subject)


def withdraw(
    fleet: Fleet, subject: str, purposes: Sequence[Purpose], terms: Terms = PLAIN
) -> ConsentStanding:
    """End a subject's consent to `purposes` at once, and return their standing.

    `terms` say how they withdrew. Raises `InputError` for an unknown subject, and also, after
    entering the withdrawal, if the fleet holds the name in a second spelling.

        withdraw(fleet, "ada", [Purpose.TRAIN])
    """
    with fleet.transaction() as ledger:
        subject = spellings.find(ledger.connection, subject)
        decisions.withdraw(ledger, subject, *purposes, terms=terms)
    with fleet.reading() as connection:
        spellings.require_decided(connection, subject, "the withdrawal is entered, but ")
    return standing(fleet, subject)


def standing(fleet: Fleet, subject: str, at: datetime | None = None) -> ConsentStanding:
    """Return what a subject consents to at the time `at`, or now, and all their decisions.

    Raises `InputError` for an unknown subject.

        Purpose.TRAIN in standing(fleet, "ada").purposes
    """
    with fleet.reading() as connection:
        return standing_of(connection, spellings.find(connection, subject), fleet.clock.now(), at)


def make_keys(fleet: Fleet, names: Iterable[str]) -> None:
    """Call it before entering many new subjects, so that no transaction syncs all their keys."""
    keys = sorted(map(subject_key, set(names)))
    if len(keys) >= _MANY_KEYS:
        with scratch_writes():
            in_turns(fleet.transaction, keys, fleet.vault.make_key)
        sync_everything()
