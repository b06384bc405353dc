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
from covey.server.staging import production, record, reports
from covey.server.staging.evidence import StageSnapshot
from covey.server.staging.judge import Verdict, Waiver, judge
from covey.server.staging.record import Act, Step, current, timeline
from covey.server.storage.tables.rollout import rollouts

_NEXT = {Stage.SHADOW: Stage.CANARY, Stage.CANARY: Stage.BETA, Stage.BETA: Stage.PRODUCTION}
_LONGEST_TEXT = 500


def power_analyses(fleet: Fleet, version: int, *, sites: Sequence[str] = ()) -> list[PowerAnalysis]:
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
        manifest = catalogue.manifest_of(connection, version)
        underpowered: list[PowerAnalysis] = []
        reason = "forced past its gates" if manifest.overridden else "passed its gates"
        if manifest.evidence and manifest.evidence.basis == "fleet":
            reason += ", with no closed-loop test"
        stage = Stage.SHADOW if shadow or rollout.rules.shadow.always else Stage.CANARY
        if rollout.shadow_only:
            stage, reason = Stage.SHADOW, "it only proposes"
            planning.pool(connection, rollout, now).require_enough(stage)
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
            underpowered = [analysis for analysis in pool.power_analyses() if analysis.warning]
            pool.require_enough(stage)
            if underpowered:
                stages = " and ".join(analysis.stage for analysis in underpowered)
                reason += f"; too few reports for proof in {stages}"
                if approval is not None:
                    reason += f", so that is waived: {_text(approval)}"
        row = dict(rollout) | {"rules": rollout.rules.model_dump(mode="json")}
        connection.execute(rollouts.insert(), row)
        manual = ManualStep(by=by and _text(by), words=reason)
        step = transitions.enter(fleet, ledger, rollout, stage, reason, manual=manual)
        if outdated := production.outdated(connection, rollout):
            text = (
                f"Release {version} passes over {len(outdated)} of its robots, whose Covey is too "
                "old for it. They keep their policy; `covey rollout status` names them. Upgrade "
                "Covey on each, and restart `covey robot run`"
            )
            notifications.queue(fleet, connection, "rollout.outdated", text)
        for analysis in underpowered:
            if approval is None:
                text = f"Release {version}: {analysis.warning}"
                notifications.queue(fleet, connection, "rollout.weak", text)
            else:
                waived = (Waiver.EVIDENCE,)
                _add_act(ledger, step, "approved", approval, by, waived, ahead_of=analysis.stage)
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
        waived = tuple(sorted(set(map(Waiver, waive))))
        _add_act(ledger, step, "approved", reason or "approved", by, waived)
        return _decide(fleet, ledger, step)


def pause(fleet: Fleet, reason: str = "", *, by: str | None = None) -> Step:
    """Hold the stage on trial where it is. Its robots keep the release, and harm rolls it back.

    Returns the current step. Raises `RefusedError` if none is on trial, or it is paused already.

        pause(fleet, "a storm is coming", by="ada")
    """
    return _pause_or_resume(fleet, "paused", reason, by)


def resume(fleet: Fleet, reason: str = "", *, by: str | None = None) -> Step:
    """Let a paused rollout go on.

    Returns the current step. Raises `RefusedError` if none is on trial, or it is not paused.

        resume(fleet, "the storm has passed", by="ada")
    """
    return _pause_or_resume(fleet, "resumed", reason, by)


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
        if version is None:
            last = current(connection) or record.latest(connection)[0]
            if last.ended:
                raise InputError("the last rollout has been ended; name the release to roll back")
            version = last.version
        sites = planning.checked_sites(connection, version, sites)
        manual = ManualStep(by=by and _text(by), words=reason)
        steps = monitoring.roll_back_release(fleet, ledger, version, reason, sites, manual)
        if not steps:
            where = " at those sites" if sites else ""
            raise RefusedError(f"release {version} is neither on trial nor in production{where}")
        return steps[-1]


def take_incident(fleet: Fleet, ledger: Ledger, robot: str, incident: Incident) -> None:
    """Store a robot's safety event, and act on it in the same transaction."""
    reports.store_incident(ledger.connection, robot, incident, fleet.clock.now())
    monitoring.alert_of_incident(fleet, ledger, robot, incident)
    step = current(ledger.connection)
    if step and StageSnapshot(ledger.connection, step, fleet.clock.now()).incident():
        _decide(fleet, ledger, step)


def _decide(fleet: Fleet, ledger: Ledger, step: Step) -> Step:
    connection = ledger.connection
    if why := monitoring.why_obsolete(connection, step):
        return transitions.roll_back(fleet, ledger, step, why)
    trial = StageSnapshot(connection, step, fleet.clock.now())
    analyses = record.analyses(connection, step)
    while not (analyses and analyses[-1].finding.worse):
        if (analysis := trial.due_analysis(analyses)) is None:
            break
        record.add_analysis(connection, step, analysis)
        analyses.append(analysis)
    rollout = trial.rollout
    decision = judge(rollout.rules, trial.situation(analyses))
    if decision.verdict is Verdict.ROLL_BACK:
        return transitions.roll_back(fleet, ledger, step, decision.reason)
    if decision.verdict is Verdict.PROMOTE:
        stage = Stage.SHADOWED if rollout.shadow_only else _NEXT[step.stage]
        return transitions.enter(fleet, ledger, rollout, stage, decision.reason)
    transitions.reconcile(fleet, ledger, step, trial.robots)
    if decision.needs_person:
        text = f"Release {step.version} waits in {step.stage} for {'; '.join(decision.needs)}"
        once = f"{step.id} {step.time}"
        notifications.queue(fleet, connection, "rollout.waiting", text, once=once)
    return step


def _pause_or_resume(fleet: Fleet, kind: record.RolloutAction, reason: str, by: str | None) -> Step:
    with fleet.transaction() as ledger:
        step = _on_trial(ledger.connection)
        if record.is_paused(record.acts(ledger.connection, step.rollout)) == (kind == "paused"):
            state = "paused" if kind == "paused" else "not paused"
            raise RefusedError(f"release {step.version} is {state}")
        _add_act(ledger, step, kind, reason or kind, by)
        return _decide(fleet, ledger, step)


def _on_trial(connection: Connection) -> Step:
    if (step := current(connection)) is None:
        raise RefusedError("no release is on trial", see("rollout status"))
    return step


def _add_act(
    ledger: Ledger,
    step: Step,
    kind: record.RolloutAction,
    reason: str,
    by: str | None,
    waived: tuple[Waiver, ...] = (),
    ahead_of: Stage | None = None,
) -> None:
    act = Act(
        stage=ahead_of or step.stage,
        kind=kind,
        time=ledger.clock.now(),
        by=by and _text(by),
        reason=_text(reason),
        waived=waived,
        in_advance=ahead_of is not None,
    )
    transitions.add_act(ledger, step, act)


def _text(text: str) -> str:
    line = " ".join(text.split())
    if not line or len(line) > _LONGEST_TEXT or not line.isprintable():
        raise InputError(
            f"give a reason or a name as plain text, of 1 to {_LONGEST_TEXT} characters"
        )
    return line
