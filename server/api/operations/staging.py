"""Rollouts. Reasons are public in the ledger."""

from typing import Annotated, Any

from pydantic import Field

from covey.core.errors import InputError, RefusedError, give
from covey.core.values import Label, Value
from covey.server import rollout
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import LARGEST_PAGE
from covey.server.api.parameters import Argument, Id, Option
from covey.server.rollout.planning import PowerAnalysis
from covey.server.staging import record
from covey.server.staging.judge import Waiver
from covey.server.staging.record import Step
from covey.server.staging.status import RolloutStatus, status

Sites = Annotated[tuple[Label, ...], Option("Only there. Repeat it for more.", "SITE", "--site")]
DecidedBy = Annotated[str | None, Option("Who decided, for the ledger.", "NAME")]


class StageListing(Value):
    limit: Annotated[
        int, Field(ge=1, le=LARGEST_PAGE), Option("How many stages to list.", default=20)
    ] = 50
    before: Annotated[Id | None, Option("List those before the stage with this id.", "ID")] = None
    brief: Annotated[bool, Option("Do not count updated robots, which is slow for many.")] = False


class RolloutProposal(Value):
    version: Annotated[Id, Argument()]
    sites: Sites = ()


class RolloutPower(Value):
    outlook: tuple[PowerAnalysis, ...]

    @property
    def warnings(self) -> list[str]:
        return [stage.warning for stage in self.outlook if stage.warning]


class StartRollout(RolloutProposal):
    shadow: Annotated[bool, Option("Let it only propose at first.")] = False
    shadow_only: Annotated[bool, Option("And end there.")] = False
    approve: Annotated[
        str | None, Option("Waive the proof where the fleet cannot give it.", "REASON")
    ] = None
    anyway: Annotated[bool, Option("Start without that, and decide when it is needed.")] = False
    again: Annotated[str | None, Option("Try a policy that was rolled back.", "REASON")] = None
    by: DecidedBy = None


class RolloutAction(Value):
    reason: Annotated[str, Option("For the ledger, where it is public.", "TEXT")] = ""
    by: DecidedBy = None


class Approval(RolloutAction):
    waive: Annotated[
        tuple[Waiver, ...], Option("Go on without it. Repeatable.", "|".join(Waiver))
    ] = ()
    step: Annotated[Id | None, Option("Refuse unless this stage is still on trial.", "ID")] = None


class Approved(Step):
    needs: tuple[str, ...]  # if the stage has not ended


class Rollback(RolloutAction):
    version: Annotated[Id | None, Argument("By default, the latest rollout's.")] = None
    sites: Sites = ()


def step_in_words(step: Step) -> str:
    ended = step.settled and step.stage != "production"
    state = stage_in_words(step) if ended else f"in {stage_in_words(step)}"
    return f"Release {step.version} is {state}, on {step.robots} robots"


def stage_in_words(step: Step) -> str:
    return f"{step.stage} at {', '.join(step.sites)}" if step.sites else step.stage


def _approval_in_words(step: Approved) -> str:
    text = step_in_words(step)
    return f"{text}. It still needs {'; '.join(step.needs)}" if step.needs else text


def _pause_in_words(step: Step) -> str:
    return step_in_words(step) if step.settled else f"{step_in_words(step)}, and paused"


def _start_choices(entered: dict[str, Any]) -> dict[str, Any]:
    """The form has a menu for the first stage, and one for a fleet that cannot give proof."""
    first, weak = entered.get("first"), entered.get("weak")
    if weak == "approve" and "reason" not in entered:
        raise InputError("say why the proof is waived, for the ledger")
    return entered | {
        "shadow": first == "shadow",
        "shadow_only": first == "shadow-only",
        "anyway": weak == "anyway",
        "approve": entered["reason"] if weak == "approve" else None,
    }


@operation("GET", "/rollout", Scope.TRAINING_READ, command=CliCommand("rollout status"))
def rollout_status(caller: Caller, request: StageListing) -> RolloutStatus:
    """Show each stage and why it was entered, and what the one on trial still needs."""
    return status(caller.fleet, limit=request.limit, before=request.before, brief=request.brief)


@operation("GET", "/rollout/outlook", Scope.TRAINING_READ)
def analyse_power(caller: Caller, request: RolloutProposal) -> RolloutPower:
    """What canary and beta could show, before they start."""
    return RolloutPower(
        outlook=rollout.power_analyses(caller.fleet, request.version, sites=request.sites)
    )


@operation(
    "POST",
    "/rollout/start",
    Scope.ROLLOUT_WRITE,
    form=Form("/rollout", step_in_words, prepare=_start_choices),
)
def start_rollout(caller: Caller, request: StartRollout) -> Step:
    """Give a release to its first robots. If proof is unlikely, give `approve` or `anyway`."""
    decided = request.shadow_only or request.anyway or request.approve is not None
    if not decided and analyse_power(caller, request).warnings:
        raise RefusedError(
            "this fleet cannot give enough evidence",
            give(
                "give {} REASON to go on without the proof, which the ledger records, "
                "or {} to decide when the stage is reached",
                "approve",
                "anyway",
                advice="reload this page, and choose what to do without the proof",
            ),
        )
    return rollout.start(
        caller.fleet,
        request.version,
        sites=request.sites,
        shadow=request.shadow,
        shadow_only=request.shadow_only,
        approval=request.approve,
        again=request.again,
        by=caller.person(request.by),
    )


@operation(
    "POST",
    "/rollout/approve",
    Scope.ROLLOUT_WRITE,
    command=CliCommand("rollout approve", _approval_in_words),
    form=Form("/rollout", lambda step: f"Approved. {_approval_in_words(step)}"),
)
def approve(caller: Caller, request: Approval) -> Approved:
    """Agree to the end of the stage on trial, without what is waived."""
    with caller.fleet.reading() as connection:
        before = record.current(connection)
    if before and request.step not in (None, before.id):
        raise RefusedError(f"release {before.version} is in {before.stage} by now; look again")
    step = rollout.approve(
        caller.fleet, request.reason, waive=request.waive, by=caller.person(request.by)
    )
    after = status(caller.fleet).trial
    needs = after.decision.needs if after and after.step == before else ()
    return Approved(**dict(step), needs=needs)


@operation(
    "POST",
    "/rollout/pause",
    Scope.ROLLOUT_WRITE,
    command=CliCommand("rollout pause", _pause_in_words),
    form=Form("/rollout"),
)
def pause(caller: Caller, request: RolloutAction) -> Step:
    """Hold the stage on trial where it is. Harm still rolls it back."""
    return rollout.pause(caller.fleet, request.reason, by=caller.person(request.by))


@operation(
    "POST",
    "/rollout/resume",
    Scope.ROLLOUT_WRITE,
    command=CliCommand("rollout resume", step_in_words),
    form=Form("/rollout", lambda step: f"Resumed. {step_in_words(step)}"),
)
def resume(caller: Caller, request: RolloutAction) -> Step:
    """Let a paused rollout go on."""
    return rollout.resume(caller.fleet, request.reason, by=caller.person(request.by))


@operation(
    "POST",
    "/rollout/rollback",
    Scope.ROLLOUT_WRITE,
    command=CliCommand("rollout rollback", step_in_words),
    form=Form("/rollout"),
)
def roll_back(caller: Caller, request: Rollback) -> Step:
    """Take robots off a release that is on trial or in production."""
    by = caller.person(request.by)
    return rollout.roll_back(
        caller.fleet, request.version, request.reason, sites=request.sites, by=by
    )
