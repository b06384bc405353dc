"""Validations with their dossiers, and releases."""

from typing import Literal

from sqlalchemy import func, select

from covey.core.errors import InputError
from covey.core.policy.manifest import Manifest
from covey.core.policy.spend import Composed
from covey.core.values import Label, Value
from covey.server import dossiers
from covey.server.access.roles import Scope
from covey.server.api.call import Id, Listing, One, call, person
from covey.server.clips import data_engine
from covey.server.clips.encrypted_objects import ClipId
from covey.server.console.routing import Page
from covey.server.dossiers import DossierRecord, Opened
from covey.server.fleet import Fleet
from covey.server.lineage import Ancestry
from covey.server.robots import roster
from covey.server.robots.selection import Selection
from covey.server.runs import accountant
from covey.server.signing import catalogue
from covey.server.storage.tables.clips import clips, sources
from covey.server.storage.tables.validations import validations
from covey.simulation.evidence.verdicts import Validation


class DossierListing(Listing):
    before: Id | None = None


class OpenDossier(One):
    by: Label | None = None


class Export(Value):
    """With `salt`, `stored` is the JSON that the validation's commitment binds."""

    validation: Validation
    stored: bytes
    salt: bytes | None


class ReleaseInfo(Manifest):
    selection: Selection
    state: Literal["signed", "drafted", "revoked"]
    composed_privacy: Composed  # of every run that it descends from


@call("GET", "/dossiers", Scope.TRAINING_READ)
def list_dossiers(fleet: Fleet, asked: DossierListing) -> Page[DossierRecord]:
    """Validations, newest first. `q` searches the policies' hashes."""
    matching = validations.c.policy_sha256.icontains(asked.q.strip(), autoescape=True)
    if asked.before:
        matching &= validations.c.id < asked.before
    query = select(validations).where(matching).order_by(validations.c.id.desc())
    with fleet.reading() as connection:
        total = connection.scalars(select(func.count()).where(matching)).one()
        rows = connection.execute(query.offset(asked.offset).limit(asked.size)).all()
    return asked.holding(
        [DossierRecord(id=it.id, day=it.day, validation=it.validation) for it in rows], total
    )


@call("GET", "/dossiers/show", Scope.TRAINING_READ)
def show_dossier(fleet: Fleet, asked: One) -> DossierRecord:
    """One validation's gates and totals."""
    with fleet.reading() as connection:
        return dossiers.find(connection, asked.id)


@call("GET", "/dossiers/export", Scope.TRAINING_READ)
def export_dossier(fleet: Fleet, asked: One) -> Export:
    """A dossier without its part from clips. The export enters the ledger."""
    verdict = show_dossier(fleet, asked).validation
    opened = without_clips(fleet, verdict)
    with fleet.transaction() as ledger:
        ledger.append("dossier.exported", commitment=verdict.commitment, with_clips=False)
    return Export(validation=verdict, stored=opened.stored, salt=opened.salt)


@call("GET", "/clip/dossier", Scope.CLIPS_VIEW, Scope.TRAINING_READ)
def whole_dossier(fleet: Fleet, asked: OpenDossier) -> Export:
    """A dossier with its part from clips. It needs training:read too, and enters the ledger."""
    verdict = show_dossier(fleet, asked).validation
    opened, by = dossiers.read(fleet, verdict), person(fleet, asked.by)
    with_clips = opened.dossier.from_clips is not None
    query = (
        select(clips.c.robot, clips.c.sha256, clips.c.day)
        .join(sources, (sources.c.robot == clips.c.robot) & (sources.c.sha256 == clips.c.sha256))
        .where(sources.c.holding == dossiers.holding_name(verdict))
    )
    with fleet.transaction() as ledger:
        if with_clips:
            if not (rows := ledger.connection.execute(query).all()):
                raise InputError("a clip in this dossier has just been erased; ask again")
            data_engine.require_usable(fleet, ledger, [ClipId(it.robot, it.sha256) for it in rows])
            for row in rows:
                facts = {"clip": row.sha256, "by": by, "as": "dossier"}
                roster.note(ledger, "clip.viewed", row.robot, row.day, **facts)
        ledger.append("dossier.exported", commitment=verdict.commitment, with_clips=with_clips)
    return Export(validation=verdict, stored=opened.stored, salt=opened.salt)


@call("GET", "/releases", Scope.TRAINING_READ)
def list_releases(fleet: Fleet, asked: Listing) -> Page[ReleaseInfo]:
    """Newest first. `q` searches numbers, states and sites. Only offline keys can sign one."""
    with fleet.reading() as connection:
        states, ancestry = catalogue.states(connection), Ancestry(connection)
        found = [
            ReleaseInfo(
                **dict(release),
                selection=catalogue.selection_of(connection, release.version),
                state=states[release.version],
                composed_privacy=accountant.of_policy(ancestry, release.policy_sha256),
            )
            for release in reversed(catalogue.listed(connection))
        ]
    return asked.of([it for it in found if asked.matches(it.version, it.state, it.selection)])


def without_clips(fleet: Fleet, verdict: Validation) -> Opened:
    opened = dossiers.read(fleet, verdict)
    if opened.dossier.from_clips is None:
        return opened
    rest = opened.dossier.without_clips()
    return Opened(dossier=rest, stored=rest.to_json(), salt=None)
