"""Legal holds."""

from datetime import date
from typing import Annotated, Literal

from fastapi import Form, Response

from covey.compliance.requests import holds, records, scope
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import Words
from covey.core.values import Label, Name, Value
from covey.server.access.roles import Scope
from covey.server.console.privacy.forms import Day, During, Stretch, names, zones
from covey.server.console.routing import Page, Router, Windowed
from covey.server.console.sign_in import Field
from covey.server.console.visit import Visiting

area = Router("Holds")


class Placing(Value):
    """On a subject, a site or some robots."""

    ground: Words
    owner: Label
    review: date
    subject: Label | None = None
    site: Label | None = None
    robots: tuple[Name, ...] = ()
    within: Stretch = scope.ALWAYS


class Renewal(Value):
    id: Name
    review: date


class HoldRelease(Value):
    id: Name
    reason: Words


@area.api("GET", "/holds", Scope.SUBJECTS_READ)
def list_holds(visit: Visiting, window: Windowed) -> Page[Hold]:
    """By review date, and the released ones last. `q` searches scopes, grounds, owners and ids."""
    with visit.fleet.reading() as connection:
        found = records.listed_holds(connection, released=True)
    return window.of([it for it in found if window.matches(it.scope, it.ground, it.owner, it.id)])


@area.api("POST", "/holds", Scope.SUBJECTS_WRITE)
def place_hold(visit: Visiting, asked: Placing) -> Hold:
    """Restrict data, and keep it from erasure and expiry."""
    return holds.place(visit.fleet, **dict(asked))


@area.api("POST", "/holds/renew", Scope.SUBJECTS_WRITE)
def renew_hold(visit: Visiting, asked: Renewal) -> Hold:
    """Record a review, and the date of the next."""
    return holds.review(visit.fleet, asked.id, asked.review)


@area.api("POST", "/holds/release", Scope.SUBJECTS_WRITE)
def release_hold(visit: Visiting, asked: HoldRelease) -> Hold:
    """End a hold. The erasures that it held up go on."""
    return holds.release(visit.fleet, asked.id, asked.reason)


@area.page("/holds", Scope.SUBJECTS_READ)
def holds_page(visit: Visiting, window: Windowed) -> Response:
    return visit.page("privacy/holds.html", holds=list_holds(visit, window), window=window)


@area.page("/holds/new", Scope.SUBJECTS_WRITE)
def placing_page(visit: Visiting, subject: str = "") -> Response:
    return visit.page("privacy/placing.html", subject=subject, zones=zones())


@area.form("/holds", Scope.SUBJECTS_WRITE)
def placing_form(
    visit: Visiting,
    on: Annotated[Literal["subject", "site", "robots"], Form()],
    name: Field,
    ground: Field,
    owner: Field,
    review: Day,
    during: During,
) -> Response:
    fields = {"ground": ground, "owner": owner.strip(), "review": review, "within": during}
    what = names(name) if on == "robots" else name.strip()
    place_hold(visit, Placing.model_validate(fields | {on: what}))
    return visit.done("/holds", "The hold is in place. Robots learn of it at their next check-in.")


@area.form("/holds/renew", Scope.SUBJECTS_WRITE)
def renewal_form(visit: Visiting, id: Field, review: Day) -> Response:
    renew_hold(visit, Renewal(id=id, review=review))
    return visit.done("/holds", f"Its next review is on {review}.")


@area.form("/holds/release", Scope.SUBJECTS_WRITE)
def release_form(visit: Visiting, id: Field, reason: Field) -> Response:
    release_hold(visit, HoldRelease(id=id, reason=reason))
    return visit.done("/holds", "The hold is released. Erasure and expiry go on.")
