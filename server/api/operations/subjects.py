"""Subjects. Find one, see all that the fleet has of them, and settle their spellings."""

from typing import Annotated

from covey.compliance.requests import filing
from covey.core.errors import InputError
from covey.core.values import Label, Name
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.operations.consent import SUBJECT_PAGE, NamedSubject
from covey.server.api.paging import PAGE_SIZE, Page, PageParams
from covey.server.api.parameters import Option, TimePeriod, robot_names
from covey.server.rights import duplicates, profile, register
from covey.server.rights.profile import Profile
from covey.server.rights.register import Listed


class ProfileQuery(PageParams):
    name: Label


class Shift(NamedSubject):
    robots: Annotated[
        tuple[Name, ...], Option("One or several.", "NAME", "--robot", read=robot_names)
    ]
    period: TimePeriod


class MergeRequest(NamedSubject):
    into: Annotated[Label, Option("The spelling that stays.", "SUBJECT")]


class MergedSubject(NamedSubject):
    merged: str


@operation("GET", "/subjects", Scope.SUBJECTS_READ)
def list_subjects(caller: Caller, request: PageParams) -> Page[Listed]:
    """Show each subject's consent and robots. `q` is part of a name, or a robot's whole name."""
    search = request.q.strip()
    return request.with_items(*register.listed(caller.fleet, search, request.offset, request.size))


@operation("GET", "/subject", Scope.SUBJECTS_READ)
def show_subject(caller: Caller, request: ProfileQuery) -> Profile:
    """Show their robots and data, who saw it, and the releases that it reached. Views are paged."""
    return profile.of(caller.fleet, request.name, limit=request.size, offset=request.offset)


@operation(
    "POST", "/subject/shift", Scope.SUBJECTS_WRITE, form=Form(SUBJECT_PAGE, "The shift is recorded")
)
def record_shift(caller: Caller, request: Shift) -> Profile:
    """Record that a teleoperator drove these robots, or may have, in that time."""
    if not request.robots:
        raise InputError("name at least one robot")
    filing.tie(caller.fleet, request.subject, request.robots, request.period)
    return profile.of(caller.fleet, request.subject, limit=PAGE_SIZE)


@operation(
    "POST",
    "/subject/merge",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("subject merge", "{result.merged} is merged into {result.subject}"),
)
def merge_subjects(caller: Caller, request: MergeRequest) -> MergedSubject:
    """Make one subject of a person who was entered in two spellings. It cannot be undone."""
    duplicates.merge(caller.fleet, request.subject, request.into)
    return MergedSubject(subject=request.into, merged=request.subject)


@operation(
    "POST",
    "/subject/separate",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("subject separate", "{result.subject} stays a subject of their own"),
)
def separate_subject(caller: Caller, request: NamedSubject) -> NamedSubject:
    """Record that a subject is another person than those whose names look the same."""
    duplicates.separate(caller.fleet, request.subject)
    return request
