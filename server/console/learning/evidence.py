"""Dossiers and releases."""

from typing import Annotated

from fastapi import Form, Query, Response

from covey.server import runs
from covey.server.access.roles import Scope
from covey.server.api.operations import evidence, releases
from covey.server.api.operations.evidence import DossierId, DossierListing, OpenDossier
from covey.server.console.context import Context, document
from covey.server.console.routing import Paging, Router
from covey.server.signing import upkeep
from covey.server.staging import record
from covey.server.staging.record import ReleaseAudience, Step
from covey.simulation.evidence import folder

router = Router("Dossiers and releases")
Numbered = Annotated[DossierId, Query()]


@router.page("/dossiers", Scope.TRAINING_READ)
def dossiers_page(context: Context, request: Annotated[DossierListing, Query()]) -> Response:
    found = evidence.list_dossiers(context.caller, request)
    return context.page("learning/dossiers.html", records=found, paging=request)


@router.page("/dossiers/show", Scope.TRAINING_READ)
def dossier_page(context: Context, request: Numbered) -> Response:
    return context.page(
        "learning/dossier.html", record=evidence.show_dossier(context.caller, request)
    )


@router.page("/dossiers/page", Scope.TRAINING_READ)
def dossier_without_clips(context: Context, request: Numbered) -> Response:
    verdict = evidence.show_dossier(context.caller, request).validation
    return document(folder.page(evidence.without_clips(context.fleet, verdict).dossier))


@router.form("/clip/dossier", Scope.CLIPS_VIEW)
def dossier_with_clips(context: Context, dossier: Annotated[int, Form()]) -> Response:
    found = evidence.whole_dossier(context.caller, OpenDossier(id=dossier))
    return document(folder.page(folder.parsed(found.validation, found.stored)))


@router.page("/releases", Scope.TRAINING_READ)
def releases_page(context: Context, request: Paging) -> Response:
    fleet = context.fleet
    with fleet.reading() as connection:
        stages = {step.version: step.stage for step in reversed(record.latest(connection))}
        live = record.live(connection)
    return context.page(
        "learning/releases.html",
        releases=releases.list_releases(context.caller, request),
        paging=request,
        stages=stages | dict.fromkeys(_replaced(live), "replaced"),
        partial={step.version for step, reach in live if reach.only or reach.barred},
        awaiting=runs.listed(fleet, runs.RunState.AWAITING),
        keys=upkeep.status(fleet),
    )


def _replaced(live: list[tuple[Step, ReleaseAudience]]) -> set[int]:
    """Those of which no robot is left, since a later release has all that they had."""
    everywhere = [(step, reach) for step, reach in live if not (reach.only or reach.barred)]
    return {step.version for step, _ in live} - {
        step.version
        for step, reach in live
        if not any(later.id > step.id and its == reach for later, its in everywhere)
    }
