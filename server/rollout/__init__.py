"""Move a release through shadow, canary, beta and production, or back.

Start with `start` and `advance`. `staging` judges a stage, and `transitions` acts on its verdict.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.core.errors import InputError, RefusedError, give, see
from covey.core.protocol.health import Incident
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.rollout import journal, monitoring, planning, transitions
from covey.server.rollout.planning import PowerAnalysis
from covey.server.rollout.transitions import ManualStep
from covey.server.settings.rollout import Stage
from covey.server.signing import catalogue
from covey.server.staging import record, reports
from covey.server.staging.evidence import StageSnapshot
from covey.server.staging.judge import Verdict, Waiver, judge
from covey.server.staging.record import Act, Step, current, timeline
from covey.server.storage.tables.rollout import rollouts

_NEXT = {Stage.SHADOW: Stage.CANARY, Stage.CANARY: Stage.BETA, Stage.BETA: Stage.PRODUCTION}
_LONGEST_TEXT = 500


def outlook(fleet: Fleet, version: int, *, sites: Sequence[str] = ()) -> list[PowerAnalysis]:
    """What canary and beta could show, before they start. Empty if it would have neither."""
    with fleet.reading() as connection:
        rollout = planning.proposed(fleet, connection, version, sites, shadow_only=False)
        if rollout.shadow_only or catalogue.manifest_of(connection, version).parent is None:
            return []
        return planning.pool(connection, rollout, fleet.clock.now()).power_analyses()


def start(
    fleet: Fleet,
    version: int,
    *,
    sites: Sequence[str] = (),
    shadow: bool = False,
    shadow_only: bool = False,
    approval: str | None = None,
    again: str | None = None,
    by: str | None = None,
) -> Step:
    """Begin rolling out a signed release, everywhere or at some `sites`, and return the first step.

    It begins with canaries, or with `shadow` as a shadow that only proposes; `shadow_only` ends it
    there. A fleet's first release goes straight to production. `approval` is a reason to waive the
    proof at stages with too few reports, which otherwise wait for a person. `by` names who asks.
    Raises `RefusedError` for a policy that was rolled back, unless `again` gives a reason to retry.

        start(fleet, 3, sites=["depot"], shadow=True).stage
    """
    with fleet.transaction() as ledger:
        connection, now = ledger.connection, fleet.clock.now()
        rollout = planning.proposed(fleet, connection, version, sites, shadow_only=shadow_only)
        manifest, weak = catalogue.manifest_of(connection, version), list[PowerAnalysis]()
        reason = "forced past its gates" if manifest.overridden else "passed its gates"
        if manifest.evidence and manifest.evidence.basis == "fleet":
            reason += ", with no closed-loop test"
        stage = Stage.SHADOW if shadow or rollout.rules.shadow.always else Stage.CANARY
        if rollout.shadow_only:
            stage, reason = Stage.SHADOW, "it only proposes"
            planning.pool(connection, rollout, now).first(stage)
        elif manifest.parent is None:
            stage, reason = Stage.PRODUCTION, "the fleet's first policy"
        else:
            if again is not None:
                reason += f", and is tried again: {_text(again)}"
            elif journal.was_rolled_back(fleet, manifest.policy_sha256, rollout.sites):
                raise RefusedError(
                    "this policy was rolled back",
                    give("to try it, give {} REASON", "again", advice="to try it, say why above"),
                )
            pool = planning.pool(connection, rollout, now)
            weak = [analysis for analysis in pool.power_analyses() if analysis.warning]
            pool.first(stage)
            if weak:
                reason += f"; too few reports for proof in {' and '.join(e.stage for e in weak)}"
                reason += "" if approval is None else f", so that is waived: {_text(approval)}"
        row = dict(rollout) | {"rules": rollout.rules.model_dump(mode="json")}
        connection.execute(rollouts.insert(), row)
        order = ManualStep(by=by and _text(by), words=reason)
        step = transitions.enter(fleet, ledger, rollout, stage, reason, order=order)
        for weak_stage in weak:
            if approval is None:
                notifications.tell(
                    fleet, connection, "rollout.weak", f"Release {version}: {weak_stage.warning}"
                )
            else:
                approving = _act(fleet, weak_stage.stage, "approved", approval, by)
                changes = {"waived": (Waiver.EVIDENCE,), "in_advance": True}
                transitions.act(ledger, rollout, approving.model_copy(update=changes))
        return step


def advance(fleet: Fleet) -> Step:
    """Run the analyses that are due, and act on them. Gives the stage on trial, or the last."""
    with fleet.transaction() as ledger:
        monitoring.watch(fleet, ledger)
        if (step := current(ledger.connection)) is not None:
            return _decide(fleet, ledger, step)
        return timeline(ledger.connection)[-1]


def approve(
    fleet: Fleet, reason: str = "", *, waive: Collection[Waiver] = (), by: str | None = None
) -> Step:
    """Approve the end of the stage on trial, and return the step at which the rollout then stands.

    The stage ends once nothing else is lacking. `waive` excuses it from "evidence", "missing"
    robots or "concerns". Raises `InputError` for a waiver with no `reason`, and `RefusedError` if
    no release is on trial.

        approve(fleet, "the fleet is too small for proof", waive=[Waiver.EVIDENCE], by="ada")
    """
    if waive and not reason.strip():
        raise InputError(
            "a waiver needs a reason, for the ledger",
            give("give {}", "reason", advice="write one above"),
        )
    with fleet.transaction() as ledger:
        step = _on_trial(ledger.connection)
        approving = _act(fleet, step.stage, "approved", reason or "approved", by)
        waived = {"waived": tuple(sorted(set(map(Waiver, waive))))}
        transitions.act(
            ledger, record.rollout_of(ledger.connection, step), approving.model_copy(update=waived)
        )
        return _decide(fleet, ledger, step)


def pause(fleet: Fleet, reason: str = "", *, by: str | None = None) -> Step:
    """Hold the stage on trial where it is. Its robots keep the release, and harm rolls it back.

    Returns the current step. Raises `RefusedError` if none is on trial, or it is paused already.

        pause(fleet, "a storm is coming", by="ada")
    """
    return _switch(fleet, "paused", reason, by)


def resume(fleet: Fleet, reason: str = "", *, by: str | None = None) -> Step:
    """Let a paused rollout go on.

    Returns the current step. Raises `RefusedError` if none is on trial, or it is not paused.

        resume(fleet, "the storm has passed", by="ada")
    """
    return _switch(fleet, "resumed", reason, by)


def roll_back(
    fleet: Fleet,
    version: int | None = None,
    reason: str = "",
    *,
    sites: Sequence[str] = (),
    by: str | None = None,
) -> Step:
    """Take robots off a release, everywhere or at some `sites`, and return the step that did it.

    Without a `version` it is the release on trial, or else the one that has just reached
    production. Raises `RefusedError` if that release is neither on trial nor in production there.

        roll_back(fleet, 3, "it trips on stairs", sites=["depot"])
    """
    reason = f"by hand: {_text(reason)}" if reason.strip() else "by hand"
    with fleet.transaction() as ledger:
        connection = ledger.connection
        latest = record.latest(connection)
        if version is None and (last := current(connection) or latest[0]).stage not in (
            Stage.ROLLED_BACK,
            Stage.SHADOWED,
        ):
            version = last.version
        if version is None:
            raise InputError("the last rollout has been ended; name the release to roll back")
        sites = planning.checked_sites(connection, version, sites)
        order = ManualStep(by=by and _text(by), words=reason)
        steps = monitoring.undo(fleet, ledger, version, reason, sites, order)
        if not steps:
            where = " at those sites" if sites else ""
            raise RefusedError(f"release {version} is neither on trial nor in production{where}")
        return steps[-1]


def take_incident(fleet: Fleet, ledger: Ledger, robot: str, incident: Incident) -> None:
    """It is acted on in the transaction that stores it."""
    reports.store_incident(ledger.connection, robot, incident, fleet.clock.now())
    monitoring.tell_of(fleet, ledger, robot, incident)
    step = current(ledger.connection)
    if step and StageSnapshot(ledger.connection, step, fleet.clock.now()).incident():
        _decide(fleet, ledger, step)


def _decide(fleet: Fleet, ledger: Ledger, step: Step) -> Step:
    connection = ledger.connection
    if why := monitoring.why_obsolete(connection, step):
        return transitions.take_back(fleet, ledger, step, why)
    trial, taken = (
        StageSnapshot(connection, step, fleet.clock.now()),
        record.analyses(connection, step),
    )
    while not (taken and taken[-1].finding.worse) and (analysis := trial.due_analysis(taken)):
        record.add_analysis(connection, step, analysis)
        taken.append(analysis)
    rollout, situation = trial.rollout, trial.situation(taken)
    decision = judge(rollout.rules, situation)
    if decision.verdict is Verdict.ROLL_BACK:
        return transitions.take_back(fleet, ledger, step, decision.reason)
    if decision.verdict is Verdict.PROMOTE:
        stage = Stage.SHADOWED if rollout.shadow_only else _NEXT[step.stage]
        return transitions.enter(fleet, ledger, rollout, stage, decision.reason)
    transitions.reconcile(fleet, ledger, step, trial.robots)
    if decision.needs_person:
        text = f"Release {step.version} waits in {step.stage} for {'; '.join(decision.needs)}"
        notifications.tell(
            fleet, connection, "rollout.waiting", text, once=f"{step.id} {step.time}"
        )
    return step


def _switch(fleet: Fleet, kind: record.RolloutAction, reason: str, by: str | None) -> Step:
    with fleet.transaction() as ledger:
        step = _on_trial(ledger.connection)
        if record.is_paused(record.acts(ledger.connection, step.rollout)) == (kind == "paused"):
            state = "paused" if kind == "paused" else "not paused"
            raise RefusedError(f"release {step.version} is {state}")
        rollout = record.rollout_of(ledger.connection, step)
        transitions.act(ledger, rollout, _act(fleet, step.stage, kind, reason or kind, by))
        return _decide(fleet, ledger, step)


def _on_trial(connection: Connection) -> Step:
    if (step := current(connection)) is None:
        raise RefusedError("no release is on trial", see("rollout status"))
    return step


def _act(
    fleet: Fleet, stage: Stage, kind: record.RolloutAction, reason: str, by: str | None
) -> Act:
    return Act(
        stage=stage, kind=kind, time=fleet.clock.now(), by=by and _text(by), reason=_text(reason)
    )


def _text(text: str) -> str:
    if not (line := " ".join(text.split())) or len(line) > _LONGEST_TEXT or not line.isprintable():
        raise InputError(
            f"give a reason or a name as plain text, of 1 to {_LONGEST_TEXT} characters"
        )
    return line
