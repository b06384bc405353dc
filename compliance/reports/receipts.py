"""A subject's consent receipt, in the four parts of ISO/IEC TS 27560.

The fields follow the W3C Data Privacy Vocabulary's guide to that specification.
"""

from datetime import datetime
from typing import Literal, TypeAlias

from covey.compliance.consent import notices
from covey.compliance.consent.notices import Notice
from covey.compliance.consent.standing import ConsentDecision, standing_of
from covey.compliance.reports.activities import Activity, activities
from covey.compliance.reports.controller import DataController
from covey.compliance.reports.deployment import ReportSource
from covey.compliance.requests import spellings
from covey.core.protocol import declared
from covey.core.values import Value, sha256

State: TypeAlias = Literal["given", "renewed", "refused", "withdrawn", "expired"]

RIGHTS = "access", "rectification", "erasure", "restriction", "portability", "complaint"


class ReceiptHeader(Value):
    schema_version: Literal["covey-consent-receipt/1"] = "covey-consent-receipt/1"
    record_id: str  # the same for as long as the decisions are
    subject_id: str
    issued: datetime


class NoticeSeen(Value):
    version: str
    language: str | None = None
    sha256: str | None = None


class Processing(Activity):
    in_force: bool
    notice: NoticeSeen | None
    controllers: tuple[str, ...] = ("controller",)  # the ids of parties
    storage_location: str | None
    jurisdiction: str | None
    recipients: tuple[str, ...]
    withdrawal_method: str
    rights: tuple[str, ...] = RIGHTS
    authority: str | None


class Party(Value):
    id: str
    type: Literal["controller", "protection officer", "representative", "recipient"]
    name: str | None
    address: str | None = None
    contact: str | None = None


class ConsentEvent(Value):
    id: str
    purpose: str
    time: datetime
    valid_from: datetime
    valid_until: datetime | None
    actor: str
    type: Literal["expressed consent"] = "expressed consent"
    state: State
    method: str
    notice: NoticeSeen | None


class Receipt(Value):
    header: ReceiptHeader
    processing: tuple[Processing, ...]
    sent_without_consent: tuple[str, ...]  # by any robot, whatever the subject has decided
    parties: tuple[Party, ...]
    events: tuple[ConsentEvent, ...]
    incomplete: tuple[str, ...]  # what the specification asks for, and the fleet has not given


def receipt(fleet: ReportSource, subject: str) -> Receipt:
    deployment = fleet.deployment
    controller = deployment.controller
    with fleet.reading() as connection:
        subject = spellings.find(connection, subject)
        standing = standing_of(connection, subject, fleet.clock.now())
        known_notices = notices.listed(connection)
    grants = {
        decision.purpose: decision for decision in standing.history if decision.act == "granted"
    }
    notice_by_purpose = {
        purpose: _seen(decision.notice, known_notices) for purpose, decision in grants.items()
    }
    contact = controller.contact or "the controller"
    processing = [
        Processing(
            **dict(activity),
            in_force=purpose in standing.purposes,
            notice=notice_by_purpose[purpose],
            storage_location=(
                controller.storage_location if activity.leaves_the_robot else "the robot"
            ),
            jurisdiction=controller.jurisdiction,
            recipients=controller.recipients if activity.leaves_the_robot else (),
            withdrawal_method=f"tell {contact}, or run `covey robot withdraw` on the robot",
            authority=controller.authority,
        )
        for purpose, activity in activities(deployment).items()
        if purpose in grants
    ]
    lacking = [
        f"the notice for {activity.purpose}"
        for activity in processing
        if not (activity.notice and activity.notice.sha256)
    ]
    identity = "\n".join(
        [deployment.name, subject, *(decision.id for decision in standing.history)]
    )
    return Receipt(
        header=ReceiptHeader(
            record_id=sha256(identity.encode())[:32], subject_id=subject, issued=standing.at
        ),
        processing=tuple(processing),
        sent_without_consent=declared.leaving(None),
        parties=tuple(_parties(controller)),
        events=tuple(_events(standing.history, known_notices, standing.at)),
        incomplete=(*(f"{setting} in fleet.toml" for setting in controller.missing()), *lacking),
    )


def _events(
    history: tuple[ConsentDecision, ...], known_notices: dict[str, Notice], now: datetime
) -> list[ConsentEvent]:
    events: list[ConsentEvent] = []
    last: dict[str, State] = {}
    for decision in history:
        if decision.purpose is None:
            continue
        state: State
        if decision.act == "withdrawn":
            state = "refused" if last.get(decision.purpose, "refused") == "refused" else "withdrawn"
        elif decision.until and decision.until <= now:
            state = "expired"
        else:
            state = "renewed" if last.get(decision.purpose) in ("given", "renewed") else "given"
        last[decision.purpose] = state
        decider = "someone at the robot" if decision.proof else decision.subject
        events.append(
            ConsentEvent(
                id=decision.id,
                purpose=decision.purpose,
                time=decision.since if decision.proof else decision.decided,
                valid_from=decision.since,
                valid_until=decision.until,
                actor=decision.by or decider,
                state=state,
                method=decision.method,
                notice=_seen(decision.notice, known_notices),
            )
        )
    return events


def _parties(controller: DataController) -> list[Party]:
    parties = [
        Party(
            id="controller",
            type="controller",
            name=controller.name,
            address=controller.address,
            contact=controller.contact,
        )
    ]
    if officer := controller.protection_officer:
        parties.append(Party(id="officer", type="protection officer", name=officer))
    if representative := controller.representative:
        parties.append(Party(id="representative", type="representative", name=representative))
    return parties + [Party(id=name, type="recipient", name=name) for name in controller.recipients]


def _seen(version: str | None, known_notices: dict[str, Notice]) -> NoticeSeen | None:
    if version is None:
        return None
    if (notice := known_notices.get(version)) is None:
        return NoticeSeen(version=version)
    return NoticeSeen(version=version, language=notice.language, sha256=notice.sha256)
