"""Dossiers and releases."""

from typing import Annotated

from fastapi import Form, Query, Response

from covey.server import runs
from covey.server.access.roles import Scope
from covey.server.api.operations import evidence, releases
from covey.server.api.operations.evidence import DossierId, DossierListing, OpenDossier
from covey.server.console.routing import Listed, Router
from covey.server.console.visit import Visiting, document
from covey.server.signing import upkeep
from covey.server.staging import record
from covey.server.staging.record import ReleaseAudience, Step
from covey.simulation.evidence import folder

area = Router("Dossiers and releases")
Numbered = Annotated[DossierId, Query()]


@area.page("/dossiers", Scope.TRAINING_READ)
def dossiers_page(visit: Visiting, request: Annotated[DossierListing, Query()]) -> Response:
    found = evidence.list_dossiers(visit.caller, request)
    return visit.page("learning/dossiers.html", records=found, window=request)


@area.page("/dossiers/show", Scope.TRAINING_READ)
def dossier_page(visit: Visiting, request: Numbered) -> Response:
    return visit.page("learning/dossier.html", record=evidence.show_dossier(visit.caller, request))


@area.page("/dossiers/page", Scope.TRAINING_READ)
def dossier_without_clips(visit: Visiting, request: Numbered) -> Response:
    verdict = evidence.show_dossier(visit.caller, request).validation
    return document(folder.page(evidence.without_clips(visit.fleet, verdict).dossier))


@area.form("/clip/dossier", Scope.CLIPS_VIEW)
def dossier_with_clips(visit: Visiting, dossier: Annotated[int, Form()]) -> Response:
    found = evidence.whole_dossier(visit.caller, OpenDossier(id=dossier))
    return document(folder.page(folder.parsed(found.validation, found.stored)))


@area.page("/releases", Scope.TRAINING_READ)
def releases_page(visit: Visiting, request: Listed) -> Response:
    fleet = visit.fleet
    with fleet.reading() as connection:
        stages = {step.version: step.stage for step in reversed(record.latest(connection))}
        live = record.live(connection)
    return visit.page(
        "learning/releases.html",
        releases=releases.list_releases(visit.caller, request),
        window=request,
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
