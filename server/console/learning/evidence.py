"""Dossiers and releases."""

from typing import Annotated

from fastapi import Form, Query, Response

from covey.server import runs
from covey.server.access.roles import Scope
from covey.server.api.operations import evidence, releases
from covey.server.api.operations.evidence import DossierId, DossierOpenRequest
from covey.server.console.actions import add_page
from covey.server.console.context import Context, document
from covey.server.console.routing import Paging, Router
from covey.server.signing import upkeep
from covey.server.staging.status import current_stages
from covey.simulation.evidence import folder

router = Router()
add_page(router, evidence.list_dossiers, "learning/dossiers.html", "records")
add_page(router, evidence.show_dossier, "learning/dossier.html", "record")


@router.page("/dossiers/page", Scope.TRAINING_READ)
def dossier_without_clips(context: Context, request: Annotated[DossierId, Query()]) -> Response:
    verdict = evidence.show_dossier(context.caller, request).validation
    return document(folder.page(evidence.without_clips(context.fleet, verdict).dossier))


@router.form("/clip/dossier", Scope.CLIPS_VIEW)
def dossier_with_clips(context: Context, dossier: Annotated[int, Form()]) -> Response:
    export = evidence.whole_dossier(context.caller, DossierOpenRequest(id=dossier))
    return document(folder.page(folder.parsed(export.validation, export.stored)))


@router.page("/releases", Scope.TRAINING_READ)
def releases_page(context: Context, request: Paging) -> Response:
    stages, partial = current_stages(context.fleet)
    return context.page(
        "learning/releases.html",
        releases=releases.list_releases(context.caller, request),
        paging=request,
        stages=stages,
        partial=partial,
        awaiting=runs.listed(context.fleet, runs.RunState.AWAITING),
        keys=upkeep.status(context.fleet),
    )
