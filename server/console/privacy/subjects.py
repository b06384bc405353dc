"""Find a subject, and see all that the fleet has of them."""

from contextlib import suppress

from fastapi import Response

from covey.compliance.requests import filing, queue
from covey.core.errors import InputError
from covey.core.values import Label, Name, Value
from covey.server.access.roles import Scope
from covey.server.api.paging import PAGE_SIZE, Page
from covey.server.api.parameters import Stretch, robot_names
from covey.server.console.privacy import consent
from covey.server.console.privacy.forms import During, zones
from covey.server.console.routing import Router, Windowed
from covey.server.console.sign_in import Field
from covey.server.console.templating import link
from covey.server.console.visit import Visiting
from covey.server.rights import profile, register
from covey.server.rights.profile import Profile
from covey.server.rights.register import Listed

area = Router("Subjects")


class Shift(Value):
    subject: Label
    robots: tuple[Name, ...]
    period: Stretch


@area.api("GET", "/subjects", Scope.SUBJECTS_READ)
def list_subjects(visit: Visiting, window: Windowed) -> Page[Listed]:
    """Each subject's consent and robots. `q` is part of a name, or the whole name of a robot."""
    return window.holding(*register.listed(visit.fleet, window.q.strip(), window.offset, PAGE_SIZE))


@area.api("GET", "/subject", Scope.SUBJECTS_READ)
def show_subject(visit: Visiting, name: Label, window: Windowed) -> Profile:
    """Their robots and data, who saw it, and the releases that it reached. `page` is of views."""
    return profile.of(visit.fleet, name, limit=PAGE_SIZE, offset=window.offset)


@area.api("POST", "/subject/shift", Scope.SUBJECTS_WRITE)
def record_shift(visit: Visiting, asked: Shift) -> Profile:
    """Record that a teleoperator drove these robots, or may have, in that time."""
    if not asked.robots:
        raise InputError("name at least one robot")
    filing.tie(visit.fleet, asked.subject, asked.robots, asked.period)
    return profile.of(visit.fleet, asked.subject, limit=PAGE_SIZE)


@area.page("/subjects", Scope.SUBJECTS_READ)
def subjects_page(visit: Visiting, window: Windowed) -> Response:
    return visit.page("privacy/subjects.html", subjects=list_subjects(visit, window), window=window)


@area.page("/subject", Scope.SUBJECTS_READ)
def subject_page(visit: Visiting, name: Label, window: Windowed) -> Response:
    found, standing = show_subject(visit, name, window), None
    with suppress(InputError):  # a visitor is known only by their request
        standing = consent.show_consent(visit, name)
    return visit.page(
        "privacy/subject.html",
        profile=found,
        standing=standing,
        requests=[
            queue.queued(request, visit.fleet.clock.now().date()) for request in found.requests
        ],
        notices=consent.versions(visit),
        window=window,
    )


@area.page("/subject/shift", Scope.SUBJECTS_WRITE)
def shift_page(visit: Visiting, subject: str = "") -> Response:
    return visit.page("privacy/shift.html", subject=subject, zones=zones())


@area.form("/subject/shift", Scope.SUBJECTS_WRITE)
def shift_form(visit: Visiting, subject: Field, robots: Field, during: During) -> Response:
    made = record_shift(
        visit, Shift(subject=subject.strip(), robots=robot_names(robots), period=during)
    )
    return visit.done(link("/subject", name=made.subject), "The shift is recorded.")
