"""All that the fleet knows of one subject, at a glance."""

from datetime import datetime

from covey.compliance.consent import decisions
from covey.compliance.requests import (
    disclosures,
    filing,
    records,
    scope,
    spellings,
    subject_requests,
)
from covey.compliance.requests.disclosures import Recipient
from covey.compliance.requests.erasable import ErasureTarget
from covey.compliance.requests.records import Hold
from covey.compliance.requests.scope import RequestScope
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.core.protocol.consent import Purpose
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.rights import affected_models, stores
from covey.server.rights.affected_models import AffectedModels


class ClipAccess(Value):
    time: datetime
    deed: str
    by: str | None
    clip: str | None


class Profile(Value):
    subject: str
    consent: tuple[Purpose, ...]  # that may be acted on now
    restricted: bool
    spans: tuple[RecordingSpan, ...]
    data: dict[str, int]  # on the server, by store
    views: tuple[ClipAccess, ...]  # newest first, a page of them
    views_in_all: int
    recipients: tuple[Recipient, ...]
    models: AffectedModels
    requests: tuple[Request, ...]
    holds: tuple[Hold, ...]


def of(fleet: Fleet, subject: str, *, limit: int = 100, offset: int = 0) -> Profile:
    """A teleoperator's data counts all the clips of the days of their shifts."""
    now = fleet.clock.now()
    with fleet.reading() as connection:
        subject = spellings.of(connection, subject)
        requests = [] if "\0" in subject else subject_requests.listed(connection, subject=subject)
        if not requests:
            filing.require_known(connection, subject)
        spans = scope.of_subject(connection, subject)
        counts = stores.count(fleet, connection, ErasureTarget.whole(subject, spans))
        views = [
            ClipAccess(
                time=facts["time"],
                deed=kind.replace(".", " "),
                by=facts.get("by") or facts.get("recipient"),
                clip=facts.get("clip"),
            )
            for _, kind, facts in fleet.ledger(connection).about(subject)
            if kind.endswith(("viewed", "exported"))
        ]
        all_spans = spans + [
            span for request in requests for span in scope.present(connection, request)
        ]
        return Profile(
            subject=subject,
            consent=tuple(sorted(decisions.granted_by(connection, now, subject))),
            restricted=subject in decisions.restricted(connection)
            or any(request.restricts for request in requests),
            spans=tuple(spans),
            data={name: count for name, count in counts.items() if count},
            views=tuple(views[::-1][offset:][:limit]),
            views_in_all=len(views),
            recipients=tuple(disclosures.recipients(connection, all_spans)),
            models=affected_models.of(connection, all_spans, now, subject),
            requests=tuple(requests),
            holds=tuple(
                hold
                for hold in records.listed_holds(connection)
                if hold.subject == subject
                or any(map(RequestScope(spans).shares_a_day, scope.present(connection, hold)))
            ),
        )
