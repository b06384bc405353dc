"""Releases. Only offline keys can sign one."""

from typing import Literal

from covey.core.policy.manifest import Manifest
from covey.core.policy.spend import Composed
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, operation
from covey.server.api.paging import Page, PageParams
from covey.server.lineage import Ancestry
from covey.server.robots.selection import Selection
from covey.server.runs import accountant
from covey.server.signing import catalogue


class ReleaseInfo(Manifest):
    selection: Selection
    state: Literal["signed", "drafted", "revoked"]
    composed_privacy: Composed  # of every run that it descends from


_COLUMNS = {
    "RELEASE": "version",
    "PARENT": "parent",
    "DAY": "day",
    "STATE": "state",
    "GATES": "standing",
    "FOR": "selection",
    "PRIVACY": "composed_privacy.bound",
    "CLIPS": "clips_use",
}


@operation(
    "GET",
    "/releases",
    Scope.TRAINING_READ,
    command=CliCommand(
        "release list",
        help="Show every release.",
        list_name="releases",
        columns=_COLUMNS,
        reverse=True,
    ),
)
def list_releases(caller: Caller, request: PageParams) -> Page[ReleaseInfo]:
    """Newest first. `q` searches numbers, states and sites."""
    with caller.fleet.reading() as connection:
        states, ancestry = catalogue.states(connection), Ancestry(connection)
        listed = [
            ReleaseInfo(
                **dict(release),
                selection=catalogue.selection_of(connection, release.version),
                state=states[release.version],
                composed_privacy=accountant.of_policy(ancestry, release.policy_sha256),
            )
            for release in reversed(catalogue.listed(connection))
        ]
    return request.of(
        [
            release
            for release in listed
            if request.matches(release.version, release.state, release.selection)
        ]
    )
