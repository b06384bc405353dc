"""Legal holds. Held data is restricted, and neither erased nor expired until the release."""

import secrets
from collections.abc import Sequence
from datetime import date

from sqlalchemy import Connection

from covey.compliance.consent import decisions
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import filing, records, scope, spellings, subject_requests
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import RecordingSpan
from covey.core.errors import InputError, RefusedError, give, see
from covey.core.protocol.gateway import Period
from covey.core.system.files import check


def place(
    fleet: FleetRecords,
    *,
    ground: str,
    owner: str,
    review: date,
    subject: str | None = None,
    site: str | None = None,
    robots: Sequence[str] = (),
    within: Period = scope.ALWAYS,
) -> Hold:
    """Hold a subject, a site or some robots. A subject's whole time also stops recording."""
    if (subject is not None) + (site is not None) + bool(robots) != 1:
        raise InputError(
            "a hold needs one scope", give("give {}, {} or {}", "subject", "site", "robots")
        )
    if within.since and within.until:
        filing.require_ends(within, "a hold")
    with fleet.transaction() as ledger:
        connection = ledger.connection
        if subject is not None:
            filing.require_known(connection, subject := spellings.of(connection, subject))
            spellings.require_decided(connection, subject)
            covered, spans = f"subject {subject}", scope.of_subject(connection, subject, within)
        elif site is not None:
            covered, spans = f"site {site}", scope.of_site(connection, site, within)
        else:
            robots = [spellings.find_robot(connection, robot) for robot in robots]
            covered = f"robot {', '.join(robots)}"
            spans = [RecordingSpan(robot=robot, period=within) for robot in robots]
        has_episodes = any(subject in names for names in fleet.public_subjects(connection))
        if within != scope.ALWAYS and not (spans or has_episodes):
            raise InputError(f"the {covered} had no robot in that time, so nothing would be held")
        fields = {
            "id": secrets.token_hex(8),
            "scope": f"{covered}, {in_words(within)}",
            "subject": subject,
            "whole": within == scope.ALWAYS,
            "spans": spans,
            "ground": ground,
            "owner": owner,
            "placed": fleet.clock.now().date(),
            "review": _review_date(fleet, review),
        }
        return settle(fleet, ledger, check(Hold, fields, "the hold"), "placed")


def review(fleet: FleetRecords, name: str, next_review: date) -> Hold:
    with fleet.transaction() as ledger:
        hold = _in_force(ledger.connection, name)
        hold = hold.model_copy(update={"review": _review_date(fleet, next_review)})
        return settle(fleet, ledger, hold, "reviewed")


def release(fleet: FleetRecords, name: str, reason: str) -> Hold:
    """End a hold. The erasures that it held up go on, on the robots too."""
    with fleet.transaction() as ledger:
        ended = {"released": fleet.clock.now().date(), "reason": reason}
        hold = check(Hold, dict(_in_force(ledger.connection, name)) | ended, "the release")
        return settle(fleet, ledger, hold, "released")


def _resume(ledger: Ledger, hold: Hold) -> None:
    """Send on the erasures that a released hold had held up."""
    robots = {span.robot for span in hold.spans}
    for request in subject_requests.listed(ledger.connection):
        if hold.id in request.holds or robots & request.robots.keys():
            pending = {
                robot: progress.model_copy(update={"state": "pending"})
                for robot, progress in request.robots.items()
                if progress.state == "held" and robot in robots
            }
            records.save(ledger, request.with_progress(pending))


def enforce(fleet: FleetRecords, ledger: Ledger, hold: Hold) -> None:
    if hold.subject and hold.whole:
        change = decisions.lift if hold.released else decisions.restrict
        change(ledger, hold.subject, f"hold:{hold.id}")
    fleet.restrict_clips(ledger.connection, (span.robot for span in hold.spans))


def in_words(period: Period) -> str:
    ends = [
        f"{word} {time.isoformat(' ', 'minutes')}"
        for word, time in (("from", period.since), ("until", period.until))
        if time
    ]
    return " ".join(ends) or "at any time"


def settle(fleet: FleetRecords, ledger: Ledger, hold: Hold, event: str) -> Hold:
    """Save a changed hold, enter the `event` in the ledger, and put it into effect."""
    ledger.append(f"hold.{event}", hold=hold.id, review=hold.review)
    enforce(fleet, ledger, records.save_hold(ledger, hold))
    if hold.released:
        _resume(ledger, hold)
    return hold


def _in_force(connection: Connection, name: str) -> Hold:
    for hold in records.listed_holds(connection, released=True):
        if hold.id == name:
            if hold.released:
                raise RefusedError(f"hold {name} was released on {hold.released}")
            return hold
    raise InputError(f"there is no hold {name!r}", see("hold list"))


def _review_date(fleet: FleetRecords, day: date) -> date:
    if day < fleet.clock.now().date():
        raise InputError(f"the review date, {day}, has passed; give a later one")
    return day
