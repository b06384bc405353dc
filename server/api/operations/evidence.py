"""Validations and their dossiers."""

from pathlib import Path
from typing import Annotated

from sqlalchemy import select

from covey.core.errors import InputError
from covey.core.values import Label, Value
from covey.server import dossiers
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import BY, Argument, Id, Option
from covey.server.clips import data_engine
from covey.server.clips.encrypted_objects import ClipId
from covey.server.dossiers import DossierRecord, OpenedDossier
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.storage.tables.clips import clips, sources
from covey.server.storage.tables.validations import validations
from covey.simulation.evidence import folder
from covey.simulation.evidence.verdicts import Validation


class DossierListing(PageParams):
    before: Annotated[Id | None, Option("Show older ones.", "ID")] = None


class DossierId(Value):
    id: Annotated[Id, Argument(metavar="ID")]


class DossierOpenRequest(DossierId):
    by: Annotated[Label | None, BY] = None


class DossierExport(Value):
    """With `salt`, `stored` is the JSON that the validation's commitment binds."""

    validation: Validation
    stored: bytes
    salt: bytes | None

    def write(self, out: Path) -> Path:
        """Write it into a new folder, and give the path of its page."""
        dossier = folder.parsed(self.validation, self.stored)
        return folder.write(out, self.validation, dossier, stored=self.stored, salt=self.salt)


@operation(
    "GET",
    "/dossiers",
    Scope.TRAINING_READ,
    command=CliCommand("dossier list", help="Show the last 50 validations.", limit=50),
)
def list_dossiers(caller: Caller, request: DossierListing) -> Page[DossierRecord]:
    """Validations, newest first. `q` searches the policies' hashes."""
    matching = validations.c.policy_sha256.icontains(request.q.strip(), autoescape=True)
    if request.before:
        matching &= validations.c.id < request.before
    query = select(validations).where(matching).order_by(validations.c.id.desc())
    with caller.fleet.reading() as connection:
        return request.of_query(
            connection,
            query,
            lambda row: DossierRecord(id=row.id, day=row.day, validation=row.validation),
        )


@operation("GET", "/dossiers/show", Scope.TRAINING_READ)
def show_dossier(caller: Caller, request: DossierId) -> DossierRecord:
    """One validation's gates and totals."""
    with caller.fleet.reading() as connection:
        return dossiers.find(connection, request.id)


@operation("GET", "/dossiers/export", Scope.TRAINING_READ)
def export_dossier(caller: Caller, request: DossierId) -> DossierExport:
    """A dossier without its part from clips. The export enters the ledger."""
    verdict = show_dossier(caller, request).validation
    opened = without_clips(caller.fleet, verdict)
    with caller.fleet.transaction() as ledger:
        ledger.append("dossier.exported", commitment=verdict.commitment, with_clips=False)
    return DossierExport(validation=verdict, stored=opened.stored, salt=opened.salt)


@operation("GET", "/clip/dossier", Scope.CLIPS_VIEW, Scope.TRAINING_READ)
def whole_dossier(caller: Caller, request: DossierOpenRequest) -> DossierExport:
    """A dossier with its part from clips. It needs training:read too, and enters the ledger."""
    verdict = show_dossier(caller, request).validation
    opened, by = dossiers.read(caller.fleet, verdict), caller.person_or_login(request.by)
    with_clips = opened.dossier.from_clips is not None
    query = (
        select(clips.c.robot, clips.c.sha256, clips.c.day)
        .join(sources, (sources.c.robot == clips.c.robot) & (sources.c.sha256 == clips.c.sha256))
        .where(sources.c.holding == dossiers.object_name(verdict))
    )
    with caller.fleet.transaction() as ledger:
        if with_clips:
            if not (rows := ledger.connection.execute(query).all()):
                raise InputError("a clip in this dossier has just been erased; ask again")
            data_engine.require_usable(
                caller.fleet, ledger, [ClipId(row.robot, row.sha256) for row in rows]
            )
            for row in rows:
                facts = {"clip": row.sha256, "by": by, "as": "dossier"}
                roster.note(ledger, "clip.viewed", row.robot, row.day, **facts)
        ledger.append("dossier.exported", commitment=verdict.commitment, with_clips=with_clips)
    return DossierExport(validation=verdict, stored=opened.stored, salt=opened.salt)


def without_clips(fleet: Fleet, verdict: Validation) -> OpenedDossier:
    opened = dossiers.read(fleet, verdict)
    if opened.dossier.from_clips is None:
        return opened
    rest = opened.dossier.without_clips()
    return OpenedDossier(dossier=rest, stored=rest.to_json(), salt=None)
