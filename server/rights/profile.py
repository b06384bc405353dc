"""All that the fleet knows of one subject, at a glance."""

from datetime import datetime

from covey.compliance import consent, requests
from covey.compliance.requests import Request, Span
from covey.core.consent import Purpose
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.rights import desk, reach, recipients, records, scope, spellings, stores
from covey.server.rights.reach import Reach
from covey.server.rights.recipients import Recipient
from covey.server.rights.records import Hold
from covey.server.rights.scope import Cover
from covey.server.rights.stores import Target


class View(Value):
    time: datetime
    deed: str
    by: str | None
    clip: str | None


class Profile(Value):
    subject: str
    consent: tuple[Purpose, ...]  # that may be acted on now
    restricted: bool
    spans: tuple[Span, ...]
    data: dict[str, int]  # on the server, by store
    views: tuple[View, ...]  # newest first, a page of them
    views_in_all: int
    recipients: tuple[Recipient, ...]
    models: Reach
    requests: tuple[Request, ...]
    holds: tuple[Hold, ...]


def of(fleet: Fleet, subject: str, *, limit: int = 100, offset: int = 0) -> Profile:
    """A teleoperator's data counts all the clips of the days of their shifts."""
    now = fleet.clock.now()
    with fleet.reading() as connection:
        subject = spellings.of(connection, subject)
        asked = requests.listed(connection, subject=subject) if "\0" not in subject else []
        if not asked:
            desk.require_known(connection, subject)
        spans = scope.of_subject(connection, subject)
        target = Target.whole(subject, spans)
        counts = {
            store.name: len(store.find(fleet, connection, target).going) for store in stores.every()
        }
        views = [
            View(
                time=facts["time"],
                deed=kind.replace(".", " "),
                by=facts.get("by") or facts.get("recipient"),
                clip=facts.get("clip"),
            )
            for _, kind, facts in fleet.ledger(connection).about(subject)
            if kind.endswith(("viewed", "exported"))
        ]
        ever = spans + [span for each in asked for span in scope.present(connection, each)]
        return Profile(
            subject=subject,
            consent=tuple(sorted(consent.granted_by(connection, now, subject))),
            restricted=subject in consent.restricted(connection)
            or any(each.restricts for each in asked),
            spans=tuple(spans),
            data={name: count for name, count in counts.items() if count},
            views=tuple(views[::-1][offset:][:limit]),
            views_in_all=len(views),
            recipients=tuple(recipients.of(connection, ever)),
            models=reach.of(connection, ever, now, subject),
            requests=tuple(asked),
            holds=tuple(
                hold
                for hold in records.listed_holds(connection)
                if hold.subject == subject
                or any(map(Cover(spans).shares_a_day, scope.present(connection, hold)))
            ),
        )
