"""Releases. Only offline keys can sign one."""

from typing import Annotated, Literal

from sqlalchemy import Connection

from covey.core.policy.manifest import Manifest
from covey.core.policy.spend import Composed
from covey.core.values import Digest, Value
from covey.server import releases
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Id, Option, Requires, Upload
from covey.server.lineage import Ancestry
from covey.server.robots.selection import Selection
from covey.server.runs import accountant
from covey.server.signing import catalogue, ceremony, drafts, upkeep
from covey.server.signing.drafts import DraftStatus
from covey.server.signing.upkeep import KeyStatus


class ReleaseInfo(Manifest):
    selection: Selection
    state: Literal["signed", "drafted", "revoked"]
    composed_privacy: Composed  # of every run that it descends from


class ReleaseId(Value):
    version: Annotated[Id, Argument(metavar="VERSION")]


class ReleaseExport(ReleaseId):
    with_key: Annotated[
        bool,
        Option("Whoever has the file can then read the policy."),
        Requires(Scope.TRAINING_WRITE),  # which can fetch a policy trained from it anyway
    ] = False


class ExportedRelease(ReleaseId):
    root: Digest


class SignedDraft(Value):
    file: Annotated[Upload, Argument("From `sign`.", "FILE")]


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
            _described(connection, ancestry, manifest, states[manifest.version])
            for manifest in reversed(catalogue.listed(connection))
        ]
    return request.of(
        [
            release
            for release in listed
            if request.matches(release.version, release.state, release.selection)
        ]
    )


@operation("GET", "/releases/show", Scope.TRAINING_READ)
def show_release(caller: Caller, request: ReleaseId) -> ReleaseInfo:
    """One release."""
    with caller.fleet.reading() as connection:
        manifest = catalogue.manifest_of(connection, request.version)
        state = catalogue.states(connection)[request.version]
        return _described(connection, Ancestry(connection), manifest, state)


def _described(
    connection: Connection, ancestry: Ancestry, manifest: Manifest, state: str
) -> ReleaseInfo:
    return ReleaseInfo(
        **dict(manifest),
        selection=catalogue.selection_of(connection, manifest.version),
        state=state,
        composed_privacy=accountant.of_policy(ancestry, manifest.policy_sha256),
    )


@operation(
    "GET",
    "/releases/export",
    Scope.TRAINING_READ,
    command=CliCommand(
        "release export",
        "Check it with: covey release verify {out} --root {result.root}",
        out_name="file",
    ),
    gives_file=True,
)
def export_release(caller: Caller, request: ReleaseExport) -> ExportedRelease:
    """Write a release and its signatures to one file. With its key, it takes training:write too."""
    out = caller.output(f"{request.version}.release")
    verified = releases.export(caller.fleet, request.version, out, with_key=request.with_key)
    return ExportedRelease(version=request.version, root=verified.root)


@operation("GET", "/releases/keys", Scope.TRAINING_READ, command=CliCommand("release keys"))
def show_keys(caller: Caller, request: Value) -> KeyStatus:
    """Show which keys robots trust, until when, and what awaits signatures."""
    return upkeep.status(caller.fleet)


@operation("GET", "/releases/draft", Scope.TRAINING_READ, gives_file=True)
def export_draft(caller: Caller, request: Value) -> DraftStatus:
    """The change that awaits signatures, as a file for the holder of an offline key."""
    return ceremony.export_draft(caller.fleet, caller.output("change.json"))


@operation("POST", "/releases/submit", Scope.ROLLOUT_WRITE, command=CliCommand("release submit"))
def submit_draft(caller: Caller, request: SignedDraft) -> DraftStatus:
    """Take the signatures from a draft that was signed elsewhere. The rest of it has no effect."""
    return ceremony.submit(caller.fleet, drafts.read(request.file))
