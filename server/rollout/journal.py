"""What the journal knows of rollouts, which an older database must not undo."""

from collections.abc import Sequence

from covey.compliance.ledger.log import Ledger
from covey.core.errors import RefusedError
from covey.core.text.names import among
from covey.server.fleet import Fleet
from covey.server.rollout import transitions
from covey.server.rollout.transitions import OUTCOMES, RolloutOutcome
from covey.server.settings.rollout import Stage
from covey.server.staging import record
from covey.server.staging.record import Act


def was_rolled_back(fleet: Fleet, policy_sha256: str, sites: Sequence[str]) -> bool:
    """Whether the policy was rolled back at any of these sites, or anywhere if there are none."""
    for outcome in fleet.journal.entries(OUTCOMES):
        affected = outcome.sites or outcome.rollout_sites
        overlaps = not (sites and affected) or any(among(site, affected) for site in sites)
        is_rollback = outcome.stage is Stage.ROLLED_BACK and outcome.policy_sha256 == policy_sha256
        if is_rollback and overlaps:
            return True
    return False


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Repeat the rollbacks that the database is too old to know, and pause what was on trial."""
    outcomes = sorted(
        fleet.journal.entries(OUTCOMES),
        key=lambda outcome: (-outcome.rollout, not outcome.sites, outcome.stage),
    )
    gaps = [gap for outcome in outcomes if (gap := _repeat(fleet, ledger, outcome))]
    if (step := record.current(ledger.connection)) is not None:
        now, reason = fleet.clock.now(), "the database was restored"
        pause = Act(stage=step.stage, kind="paused", time=now, by=None, reason=reason)
        transitions.add_act(ledger, step, pause)
        gaps.append(
            f"release {step.version} was in {step.stage}, and later reports and decisions are "
            "lost; it is paused until `covey rollout resume`"
        )
    return gaps


def _repeat(fleet: Fleet, ledger: Ledger, outcome: RolloutOutcome) -> str | None:
    steps, name = record.timeline(ledger.connection, outcome.rollout), f"release {outcome.version}"
    if steps and record.rollout_of(ledger.connection, steps[0]).began != outcome.began:
        steps = []  # an earlier restore lost that rollout, and its number was used again
    if any((step.stage, step.sites) == (outcome.stage, outcome.sites) for step in steps):
        return None
    if outcome.stage is Stage.PRODUCTION:
        fleet.journal.discard(OUTCOMES, outcome.model_dump_json())
        return f"{name} reached production after the backup; that promotion is lost"
    last = next((step for step in reversed(steps) if not step.sites), None)
    if last is None or last.ended:
        return None
    try:
        transitions.roll_back(fleet, ledger, last, "again, after a restore", sites=outcome.sites)
    except RefusedError as error:
        return f"{name} was rolled back after the backup, and cannot be again: {error}"
    return f"{name} was rolled back after the backup, and is again; the reason is lost"
