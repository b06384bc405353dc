"""Legal holds. Held data is restricted, and neither erased nor expired until the release."""

import secrets
from collections.abc import Sequence
from datetime import date

from sqlalchemy import Connection

from covey.compliance.consent import decisions
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import filing, records, scope, spellings, subject_requests
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import RecordingSpan
from covey.core.errors import InputError, RefusedError, give, see
from covey.core.protocol.gateway import Period
from covey.core.system.files import check
from covey.server.fleet import Fleet
from covey.server.public import catalogue as public
from covey.server.robots import roster


def place(
    fleet: Fleet,
    *,
    ground: str,
    owner: str,
    review: date,
    subject: str | None = None,
    site: str | None = None,
    robots: Sequence[str] = (),
    within: Period = scope.ALWAYS,
) -> Hold:
    """On a subject, a site or some robots. Of a subject's whole time, it also stops recording."""
    if (subject is not None) + (site is not None) + bool(robots) != 1:
        raise InputError(
            "a hold needs one scope", give("give {}, {} or {}", "subject", "site", "robot")
        )
    if within.since and within.until:
        filing.require_ends(within, "a hold")
    with fleet.transaction() as ledger:
        connection = ledger.connection
        if subject is not None:
            filing.require_known(connection, subject := spellings.of(connection, subject))
            spellings.require_decided(connection, subject)
            what, spans = f"subject {subject}", scope.of_subject(connection, subject, within)
        elif site is not None:
            what, spans = f"site {site}", scope.of_site(connection, site, within)
        else:
            robots = [roster.spelling(connection, robot) for robot in robots]
            what = f"robot {', '.join(robots)}"
            spans = [
                RecordingSpan(robot=roster.find(connection, robot_name).name, period=within)
                for robot_name in robots
            ]
        if within != scope.ALWAYS and not (spans or public.of_subject(connection, subject)):
            raise InputError(f"the {what} had no robot in that time, so nothing would be held")
        fields = {
            "id": secrets.token_hex(8),
            "scope": f"{what}, {in_words(within)}",
            "subject": subject,
            "whole": within == scope.ALWAYS,
            "spans": spans,
            "ground": ground,
            "owner": owner,
            "placed": fleet.clock.now().date(),
            "review": _to_come(fleet, review),
        }
        return settle(fleet, ledger, check(Hold, fields, "the hold"), "placed")


def review(fleet: Fleet, name: str, next_review: date) -> Hold:
    with fleet.transaction() as ledger:
        hold = _in_force(ledger.connection, name)
        hold = hold.model_copy(update={"review": _to_come(fleet, next_review)})
        return settle(fleet, ledger, hold, "reviewed")


def release(fleet: Fleet, name: str, reason: str) -> Hold:
    """The erasures that it held up go on, on the robots too."""
    with fleet.transaction() as ledger:
        ended = {"released": fleet.clock.now().date(), "reason": reason}
        hold = check(Hold, dict(_in_force(ledger.connection, name)) | ended, "the release")
        return settle(fleet, ledger, hold, "released")


def _resume(fleet: Fleet, ledger: Ledger, hold: Hold) -> None:
    """Send on the erasures that a released hold had held up."""
    robots = {span.robot for span in hold.spans}
    for request in subject_requests.listed(ledger.connection):
        if hold.id in request.holds or robots & request.robots.keys():
            again = {
                robot: progress.model_copy(update={"state": "pending"})
                for robot, progress in request.robots.items()
                if progress.state == "held" and robot in robots
            }
            scan = request.scan if request.completed else None  # so that the stores erase again
            records.save(fleet, ledger, request.but(robots=request.robots | again, scan=scan))


def enforce(ledger: Ledger, hold: Hold) -> None:
    if hold.subject and hold.whole:
        change = decisions.lift if hold.released else decisions.restrict
        change(ledger, hold.subject, f"hold:{hold.id}")
    scope.restrict_clips(ledger.connection, hold.spans)


def in_words(period: Period) -> str:
    ends = [
        f"{word} {time.isoformat(' ', 'minutes')}"
        for word, time in (("from", period.since), ("until", period.until))
        if time
    ]
    return " ".join(ends) or "at any time"


def settle(fleet: Fleet, ledger: Ledger, hold: Hold, deed: str) -> Hold:
    ledger.append(f"hold.{deed}", hold=hold.id, review=hold.review)
    enforce(ledger, records.save_hold(fleet, ledger, hold))
    if hold.released:
        _resume(fleet, ledger, hold)
    return hold


def _in_force(connection: Connection, name: str) -> Hold:
    for hold in records.listed_holds(connection, released=True):
        if hold.id == name:
            if hold.released:
                raise RefusedError(f"hold {name} was released on {hold.released}")
            return hold
    raise InputError(f"there is no hold {name!r}", see("hold list"))


def _to_come(fleet: Fleet, day: date) -> date:
    if day < fleet.clock.now().date():
        raise InputError(f"the review date, {day}, has passed; give a later one")
    return day
