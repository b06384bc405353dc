"""The pages of a rollout."""

from typing import Annotated

from fastapi import Query, Response

from covey.core.errors import InputError, RefusedError
from covey.server import overview
from covey.server.access.roles import Scope
from covey.server.api.operations import staging
from covey.server.api.operations.staging import RolloutProposal, StageListing
from covey.server.api.parameters import lines
from covey.server.console import wording
from covey.server.console.context import Context
from covey.server.console.learning.plots import COLOURS, Series, plot
from covey.server.console.routing import Router
from covey.server.robots import roster
from covey.server.staging.status import RolloutStatus

router = Router()


@router.page("/rollout", Scope.TRAINING_READ)
def rollout_page(context: Context, request: Annotated[StageListing, Query()]) -> Response:
    if "brief" not in context.request.query_params:
        many = sum(overview.counts(context.fleet).values()) > roster.MANY
        request = request.model_copy(update={"brief": many})
    status = staging.rollout_status(context.caller, request)
    success = plot("Success, in percent", "Days of reports", _success_by_day(status), whole=True)
    return context.page("learning/rollout.html", status=status, request=request, success=success)


@router.page("/rollout/start", Scope.ROLLOUT_WRITE)
def start_page(context: Context, version: int, sites: str = "") -> Response:
    """A fleet that is too small for a canary may still try the release in shadow."""
    request, outlook, error = RolloutProposal(version=version, sites=lines(sites)), None, None
    try:
        outlook = staging.analyse_power(context.caller, request)
    except (InputError, RefusedError) as refusal:
        error = wording.for_page(refusal)
    return context.page("learning/start.html", request=request, outlook=outlook, error=error)


def _success_by_day(status: RolloutStatus) -> list[Series]:
    expected, observed = [], []
    for analysis in status.trial.looks if status.trial else ():
        if success := analysis.finding.success:
            expected.append((analysis.number, 100 * success.expected))
            observed.append((analysis.number, 100 * success.observed))
    return [
        Series("Expected of the old policy", COLOURS[1], expected),
        Series("The new policy", COLOURS[0], observed),
    ]
