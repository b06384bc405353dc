"""Start and steer a rollout."""

from typing import Annotated, Literal

from fastapi import Form, Query, Response

from covey.core.errors import InputError, RefusedError
from covey.server import overview
from covey.server.access.roles import Scope
from covey.server.api import staging
from covey.server.api.staging import (
    Approval,
    Proposal,
    Rollback,
    RolloutAction,
    Stages,
    StartRollout,
)
from covey.server.console.learning.api import area_of
from covey.server.console.learning.launch import lines
from covey.server.console.learning.plots import COLOURS, Series, plot
from covey.server.console.robots import Lines
from covey.server.console.sign_in import Field
from covey.server.console.visit import Visiting
from covey.server.robots import roster
from covey.server.staging.judge import Waiver
from covey.server.staging.status import RolloutStatus

area = area_of("Rollouts", staging)
Number = Annotated[int, Form()]


@area.page("/rollout", Scope.TRAINING_READ)
def rollout_page(visit: Visiting, asked: Annotated[Stages, Query()]) -> Response:
    if "brief" not in visit.request.query_params:
        many = sum(overview.counts(visit.fleet).values()) > roster.MANY
        asked = asked.model_copy(update={"brief": many})
    status = staging.rollout_status(visit.fleet, asked)
    looks = plot("Success, in percent", "Days of reports", _looks(status), whole=True)
    return visit.page("learning/rollout.html", status=status, asked=asked, looks=looks)


@area.page("/rollout/start", Scope.ROLLOUT_WRITE)
def start_page(visit: Visiting, version: int, sites: str = "") -> Response:
    """A fleet that is too small for a canary may still try the release in shadow."""
    asked, outlook, error = Proposal(version=version, sites=lines(sites)), None, None
    try:
        outlook = staging.outlook(visit.fleet, asked)
    except (InputError, RefusedError) as refusal:
        error = str(refusal)
    return visit.page("learning/start.html", asked=asked, outlook=outlook, error=error)


@area.form("/rollout/start", Scope.ROLLOUT_WRITE)
def start_form(
    visit: Visiting,
    version: Number,
    sites: Lines = "",
    first: Annotated[Literal["canary", "shadow", "shadow-only"], Form()] = "canary",
    weak: Annotated[Literal["", "anyway", "approve"], Form()] = "",
    reason: Field = "",
    again: Field = "",
) -> Response:
    if weak == "approve" and not reason.strip():
        raise InputError("say why the proof is waived, for the ledger")
    asked = StartRollout(
        version=version,
        sites=lines(sites),
        shadow=first == "shadow",
        shadow_only=first == "shadow-only",
        anyway=weak == "anyway",
        approve=reason if weak == "approve" else None,
        again=again.strip() or None,
    )
    step = staging.start_rollout(visit.fleet, asked)
    return visit.done("/rollout", f"{staging.where(step)}.")


@area.form("/rollout/approve", Scope.ROLLOUT_WRITE)
def approve_form(
    visit: Visiting,
    step: Number,
    waive: Annotated[tuple[Waiver, ...], Form()] = (),
    reason: Field = "",
) -> Response:
    if waive and not reason.strip():
        raise InputError("a waiver needs a reason, for the ledger")
    done = staging.approve(visit.fleet, Approval(step=step, waive=waive, reason=reason))
    needs = f" It still needs {'; '.join(done.needs)}." * bool(done.needs)
    return visit.done("/rollout", f"Approved. {staging.where(done)}.{needs}")


@area.form("/rollout/pause", Scope.ROLLOUT_WRITE)
def pause_form(visit: Visiting, reason: Field = "") -> Response:
    step = staging.pause(visit.fleet, RolloutAction(reason=reason))
    return visit.done("/rollout", f"{staging.where(step)}{', and paused' * (not step.settled)}.")


@area.form("/rollout/resume", Scope.ROLLOUT_WRITE)
def resume_form(visit: Visiting, reason: Field = "") -> Response:
    step = staging.resume(visit.fleet, RolloutAction(reason=reason))
    return visit.done("/rollout", f"Resumed. {staging.where(step)}.")


@area.form("/rollout/rollback", Scope.ROLLOUT_WRITE)
def rollback_form(
    visit: Visiting, version: Number, sites: Lines = "", reason: Field = ""
) -> Response:
    asked = Rollback(version=version, sites=lines(sites), reason=reason)
    return visit.done("/rollout", f"{staging.where(staging.roll_back(visit.fleet, asked))}.")


def _looks(status: RolloutStatus) -> list[Series]:
    looks = status.trial.looks if status.trial else ()
    seen = [(look.number, change) for look in looks if (change := look.finding.success)]
    return [
        Series(
            "Expected of the old policy", COLOURS[1], [(n, 100 * it.expected) for n, it in seen]
        ),
        Series("The new policy", COLOURS[0], [(n, 100 * it.observed) for n, it in seen]),
    ]
