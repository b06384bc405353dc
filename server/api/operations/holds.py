"""Legal holds."""

from datetime import date
from typing import Annotated, Any

from covey.compliance.requests import holds, records, scope
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import Words
from covey.core.values import Label, Name, Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Option, TimePeriod, robot_names

HoldId = Annotated[Name, Argument(metavar="HOLD")]
Review = Annotated[date, Option("When it must be looked at again.", "DATE")]


class NewHold(Value):
    ground: Annotated[Words, Option("The legal duty or claim. Certificates quote it.")]
    owner: Annotated[Label, Option("Who answers for the hold.")]
    review: Review
    subject: Annotated[Label | None, Option("Hold their data.")] = None
    site: Annotated[Label | None, Option("Hold that of its robots.")] = None
    robots: Annotated[
        tuple[Name, ...], Option("Hold its data. Repeat it for several.", flag="--robot")
    ] = ()
    within: TimePeriod = scope.ALWAYS


class HoldRenewal(Value):
    id: HoldId
    review: Review


class HoldRelease(Value):
    id: HoldId
    reason: Annotated[Words, Option("Why it ends.")]


def _covered(entered: dict[str, Any]) -> dict[str, Any]:
    """The form has one field for the name, and one that says what it names."""
    kind, name = entered.get("on", ""), entered.get("name")
    return entered | {kind: robot_names(name) if name and kind == "robots" else name}


@operation(
    "POST",
    "/holds",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("hold place", "Hold {result.id} covers {result.scope}"),
    form=Form(
        "/holds",
        "The hold is in place. Robots learn of it at their next check-in",
        prepare=_covered,
    ),
)
def place_hold(caller: Caller, request: NewHold) -> Hold:
    """Hold the data of a subject, a site or some robots, from all time or from a period."""
    return holds.place(caller.fleet, **dict(request))


_COLUMNS = {"HOLD": "id"} | {
    name.upper(): name for name in ("scope", "ground", "owner", "review", "released")
}


@operation(
    "GET",
    "/holds",
    Scope.SUBJECTS_READ,
    command=CliCommand("hold list", list_name="holds", columns=_COLUMNS),
)
def list_holds(caller: Caller, request: PageParams) -> Page[Hold]:
    """Show every hold, those in force first. A search covers scopes, grounds, owners and ids."""
    with caller.fleet.reading() as connection:
        listed = records.listed_holds(connection, released=True)
    return request.of(
        [hold for hold in listed if request.matches(hold.scope, hold.ground, hold.owner, hold.id)]
    )


@operation(
    "POST",
    "/holds/renew",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("hold renew", "Hold {result.id} is next reviewed on {result.review}"),
    form=Form("/holds", "Its next review is on {result.review}"),
)
def renew_hold(caller: Caller, request: HoldRenewal) -> Hold:
    """Record that a hold was reviewed, and still stands."""
    return holds.review(caller.fleet, request.id, request.review)


@operation(
    "POST",
    "/holds/release",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("hold release", "Hold {result.id} is released"),
    form=Form("/holds", "The hold is released. Erasure and expiry go on"),
)
def release_hold(caller: Caller, request: HoldRelease) -> Hold:
    """End a hold. Erasure and retention go on."""
    return holds.release(caller.fleet, request.id, request.reason)
