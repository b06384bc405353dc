"""Report the names that a fleet holds in several spellings, and let an officer settle them."""

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.consent.decisions import Terms
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import filing, holds, records, scope, spellings, subject_requests
from covey.compliance.tables import consent as tables
from covey.compliance.tables.erasure import shifts
from covey.compliance.tables.ties import ties
from covey.core.errors import InputError, see
from covey.core.system.checkup import Caution
from covey.core.text import names
from covey.core.values import sha256
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.public import catalogue as public
from covey.server.robots import journal, roster
from covey.server.storage.tables.public import policy_subjects, public_episodes
from covey.server.storage.tables.robots import invitations

_ALERT = "names.duplicated"
_REMEDIES = {
    "subjects": str(spellings.REMEDY),
    "robots": "each answers to its exact name alone; enrol one of them anew under another name",
    "sites": "they count as one site; give them one spelling with `covey fleet move --site`",
}


def duplicated_names(connection: Connection) -> dict[str, list[list[str]]]:
    """The spellings of each duplicated name, for those of subjects, robots and sites with any."""
    robots = roster.enrolled(connection)
    groups = {
        "subjects": spellings.all_undecided(connection),
        "robots": names.duplicates(robot.name for robot in robots),
        "sites": names.duplicates(robot.site for robot in robots),
    }
    return {kind: spelt for kind, spelt in groups.items() if spelt}


def examine(fleet: Fleet) -> str:
    """Check the fleet's names for `covey doctor`."""
    with fleet.reading() as connection:
        duplicated = duplicated_names(connection)
    if not duplicated:
        return "no subject, robot or site is entered twice"
    faults = [
        f"{kind} with one name: {', '.join(map(str, groups))}; {_REMEDIES[kind]}."
        for kind, groups in duplicated.items()
    ]
    raise Caution(" ".join(faults))


def alert(fleet: Fleet) -> None:
    """Send one alert for each set of duplicates. It names nobody."""
    with fleet.reading() as connection:
        duplicated = duplicated_names(connection)
    if duplicated:
        listed = ", ".join(f"{kind}: {len(groups)}" for kind, groups in duplicated.items())
        text = f"Some names are entered in several spellings ({listed}); see `covey doctor`."
        with fleet.database.writing() as connection:
            notifications.queue(fleet, connection, _ALERT, text, once=listed)


def separate(fleet: Fleet, subject: str) -> None:
    """Record that a subject is another person than those whose names look the same."""
    with fleet.transaction() as ledger:
        spellings.require_known(ledger.connection, subject)
        if not spellings.undecided(ledger.connection, subject):
            raise InputError(f"no other subject waits to be told apart from {subject!r}")
        ledger.connection.execute(tables.spellings.insert(), {"subject": subject})
        ledger.append("subject.separated", subject)


def merge(fleet: Fleet, subject: str, into: str) -> None:
    """Make two spellings one subject, who keeps the spelling `into`.

    The decisions of both form one history, in which the latest counts. Open requests and holds of
    either then cover the data of both.
    """
    with fleet.transaction() as ledger:
        connection = ledger.connection
        for name in subject, into:
            spellings.require_known(connection, name)
        if subject == into or not names.among(subject, [into]):
            raise InputError(
                f"{subject!r} and {into!r} are not two spellings of one name", see("doctor")
            )
        table = tables.spellings
        connection.execute(table.delete().filter_by(subject=subject))
        connection.execute(table.update().filter_by(merged_into=subject).values(merged_into=into))
        connection.execute(table.insert(), {"subject": subject, "merged_into": into})
        ledger.append("subject.merged", into, spelling=subject)
        _move_robots(ledger, subject, into)
        _move_work(fleet, ledger, subject, into)
        _move_decisions(ledger, subject, into)
        _move_requests(fleet, ledger, subject, into)


def _move_robots(ledger: Ledger, subject: str, into: str) -> None:
    connection = ledger.connection
    rename = ties.update().filter_by(kind="subject", name=subject).values(name=into)
    for robot in set(connection.scalars(rename.returning(ties.c.robot))):
        journal.record(ledger, robot)
    for row in connection.execute(select(invitations)).all():
        if row.placement and subject in row.placement["subjects"]:
            subjects = _renamed(row.placement["subjects"], subject, into)
            update = invitations.update().filter_by(robot=row.robot)
            connection.execute(update.values(placement=row.placement | {"subjects": subjects}))


def _move_work(fleet: Fleet, ledger: Ledger, subject: str, into: str) -> None:
    """Their shifts as a teleoperator, and their public episodes."""
    connection = ledger.connection
    for table in shifts, policy_subjects:
        rows = connection.execute(select(table).filter_by(subject=subject)).all()
        connection.execute(table.delete().filter_by(subject=subject))
        for moved in (row._asdict() | {"subject": into} for row in rows):
            if not connection.execute(select(table).filter_by(**moved)).first():
                connection.execute(table.insert(), moved)
        if rows and table is shifts:
            records.record_shifts(ledger, into)
            fleet.journal.discard(records.SHIFTS, subject)
    for episode in public.of_subject(connection, subject):
        update = public_episodes.update().filter_by(id=episode.id)
        connection.execute(update.values(subjects=_renamed(episode.subjects, subject, into)))


def _move_decisions(ledger: Ledger, subject: str, into: str) -> None:
    """The ledger commits to each record with its name, so they are entered anew."""
    connection, remarks = ledger.connection, tables.consent_remarks
    history = decisions.history(connection, subject)
    entered = {record.id for record in decisions.history(connection, into).records}
    terms = {
        row.record: Terms(by=row.by, note=row.note)
        for row in connection.execute(select(remarks).filter_by(subject=subject))
    }
    copies = [
        (
            record.model_copy(update={"id": copy_id, "subject": into}),
            terms.get(record.id, decisions.PLAIN),
        )
        for record in history.records
        if (copy_id := sha256(f"merged {record.id}".encode())[:32]) not in entered
    ]
    decisions.enter(ledger, copies)
    connection.execute(remarks.delete().filter_by(subject=subject))
    for reason in history.restrictions():
        decisions.lift(ledger, subject, reason)
    if granted := history.grants(ledger.clock.now()):
        decisions.withdraw(ledger, subject, *granted)


def _move_requests(fleet: Fleet, ledger: Ledger, subject: str, into: str) -> None:
    connection = ledger.connection
    for name in into, subject:
        for request in subject_requests.listed(connection, subject=name, active=True):
            if request.site is None:
                filing.extend_to(fleet, ledger, request, into)
    for hold in records.listed_holds(connection):
        if hold.subject in (subject, into):
            spans = tuple(scope.of_subject(connection, into)) if hold.whole else hold.spans
            widened = hold.model_copy(update={"subject": into, "spans": spans})
            holds.settle(fleet, ledger, widened, "merged")


def _renamed(listed: tuple[str, ...], subject: str, into: str) -> list[str]:
    return list(dict.fromkeys(into if name == subject else name for name in listed))
