"""Rollouts. Reasons are public in the ledger."""

from pydantic import Field

from covey.core.errors import RefusedError
from covey.core.values import Label, Value
from covey.server import rollout
from covey.server.access.roles import Scope
from covey.server.api.call import LARGEST_PAGE, Id, call, person
from covey.server.fleet import Fleet
from covey.server.rollout.planning import PowerAnalysis
from covey.server.staging import record
from covey.server.staging.judge import Waiver
from covey.server.staging.record import Step
from covey.server.staging.status import RolloutStatus, status


class Stages(Value):
    limit: int = Field(default=50, ge=1, le=LARGEST_PAGE)
    before: Id | None = None  # a step's id, for earlier ones
    brief: bool = False  # leave out which robots in production are updated, which is slow for many


class Proposal(Value):
    version: Id
    sites: tuple[Label, ...] = ()


class RolloutOutlook(Value):
    outlook: tuple[PowerAnalysis, ...]

    @property
    def warnings(self) -> list[str]:
        return [stage.warning for stage in self.outlook if stage.warning]


class StartRollout(Proposal):
    shadow: bool = False
    shadow_only: bool = False
    approve: str | None = None  # a reason to waive the proof where the fleet cannot give it
    anyway: bool = False  # start without that, and decide when it is needed
    again: str | None = None  # a reason to try a policy that was rolled back
    by: str | None = None


class RolloutAction(Value):
    reason: str = ""
    by: str | None = None


class Approval(RolloutAction):
    waive: tuple[Waiver, ...] = ()
    step: Id | None = None  # refused if another is on trial by then


class Approved(Step):
    needs: tuple[str, ...]  # if the stage has not ended


class Rollback(RolloutAction):
    version: Id | None = None
    sites: tuple[Label, ...] = ()


@call("GET", "/rollout", Scope.TRAINING_READ)
def rollout_status(fleet: Fleet, asked: Stages) -> RolloutStatus:
    """The verdict on trial and what it needs, production, predictions, and each stage's reason."""
    return status(fleet, limit=asked.limit, before=asked.before, brief=asked.brief)


@call("GET", "/rollout/outlook", Scope.TRAINING_READ)
def outlook(fleet: Fleet, asked: Proposal) -> RolloutOutlook:
    """What canary and beta could show, before they start."""
    return RolloutOutlook(outlook=rollout.outlook(fleet, asked.version, sites=asked.sites))


@call("POST", "/rollout/start", Scope.ROLLOUT_WRITE)
def start_rollout(fleet: Fleet, asked: StartRollout) -> Step:
    """Give a release to its first robots. If the outlook warns, give `approve` or `anyway`."""
    decided = asked.shadow_only or asked.anyway or asked.approve is not None
    if not decided and outlook(fleet, asked).warnings:
        raise RefusedError(
            "this fleet cannot give enough evidence. Give --approve REASON to go on without the "
            "proof, which the ledger records, or --anyway to decide when the stage is reached"
        )
    return rollout.start(
        fleet,
        asked.version,
        sites=asked.sites,
        shadow=asked.shadow,
        shadow_only=asked.shadow_only,
        approval=asked.approve,
        again=asked.again,
        by=person(fleet, asked.by),
    )


@call("POST", "/rollout/approve", Scope.ROLLOUT_WRITE)
def approve(fleet: Fleet, asked: Approval) -> Approved:
    """Agree to the end of the stage on trial, without what `waive` names."""
    with fleet.reading() as connection:
        before = record.current(connection)
    if before and asked.step not in (None, before.id):
        raise RefusedError(f"release {before.version} is in {before.stage} by now; look again")
    step = rollout.approve(fleet, asked.reason, waive=asked.waive, by=person(fleet, asked.by))
    after = status(fleet).trial
    needs = after.decision.needs if after and after.step == before else ()
    return Approved(**dict(step), needs=needs)


@call("POST", "/rollout/pause", Scope.ROLLOUT_WRITE)
def pause(fleet: Fleet, asked: RolloutAction) -> Step:
    """Hold the stage on trial where it is. Harm still rolls it back."""
    return rollout.pause(fleet, asked.reason, by=person(fleet, asked.by))


@call("POST", "/rollout/resume", Scope.ROLLOUT_WRITE)
def resume(fleet: Fleet, asked: RolloutAction) -> Step:
    """Let a paused rollout go on."""
    return rollout.resume(fleet, asked.reason, by=person(fleet, asked.by))


@call("POST", "/rollout/rollback", Scope.ROLLOUT_WRITE)
def roll_back(fleet: Fleet, asked: Rollback) -> Step:
    """Take robots off a release that is on trial or in production."""
    by = person(fleet, asked.by)
    return rollout.roll_back(fleet, asked.version, asked.reason, sites=asked.sites, by=by)


def where(step: Step) -> str:
    ended = step.settled and step.stage != "production"
    return f"Release {step.version} is {'in ' * (not ended)}{stage(step)}, on {step.robots} robots"


def stage(step: Step) -> str:
    return f"{step.stage} at {', '.join(step.sites)}" if step.sites else step.stage
