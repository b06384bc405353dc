"""What the journal knows of rollouts, which an older database must not undo."""

from collections.abc import Sequence

from covey.compliance.ledger.log import Ledger
from covey.core.errors import RefusedError
from covey.core.text.names import among
from covey.server.fleet import Fleet
from covey.server.rollout import transitions
from covey.server.rollout.transitions import ENDINGS, Ending
from covey.server.settings.rollout import Stage
from covey.server.staging import record
from covey.server.staging.record import Act


def was_rolled_back(fleet: Fleet, policy_sha256: str, sites: Sequence[str]) -> bool:
    """At any of these sites, or anywhere if there are none."""
    for ending in fleet.journal.entries(ENDINGS):
        affected = ending.sites or ending.rollout_sites
        overlap = not (sites and affected) or any(among(site, affected) for site in sites)
        if (ending.stage, ending.policy_sha256) == (Stage.ROLLED_BACK, policy_sha256) and overlap:
            return True
    return False


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Repeat the rollbacks that the database is too old to know, and pause what was on trial."""
    endings = sorted(
        fleet.journal.entries(ENDINGS),
        key=lambda ending: (-ending.rollout, not ending.sites, ending.stage),
    )
    gaps = [gap for ending in endings if (gap := _repeat(fleet, ledger, ending))]
    if (step := record.current(ledger.connection)) is not None:
        now, reason = fleet.clock.now(), "the database was restored"
        pause = Act(stage=step.stage, kind="paused", time=now, by=None, reason=reason)
        transitions.act(ledger, record.rollout_of(ledger.connection, step), pause)
        gaps.append(
            f"release {step.version} was in {step.stage}, and later reports and decisions are "
            "lost; it is paused until `covey rollout resume`"
        )
    return gaps


def _repeat(fleet: Fleet, ledger: Ledger, ending: Ending) -> str | None:
    steps, name = record.timeline(ledger.connection, ending.rollout), f"release {ending.version}"
    if steps and record.rollout_of(ledger.connection, steps[0]).began != ending.began:
        steps = []  # an earlier restore lost that rollout, and its number was used again
    if any((step.stage, step.sites) == (ending.stage, ending.sites) for step in steps):
        return None
    if ending.stage is Stage.PRODUCTION:
        fleet.journal.discard(ENDINGS, ending.model_dump_json())
        return f"{name} reached production after the backup; that promotion is lost"
    last = next((step for step in reversed(steps) if not step.sites), None)
    if last is None or last.stage in (Stage.ROLLED_BACK, Stage.SHADOWED):
        return None
    try:
        transitions.take_back(fleet, ledger, last, "again, after a restore", sites=ending.sites)
    except RefusedError as error:
        return f"{name} was rolled back after the backup, and cannot be again: {error}"
    return f"{name} was rolled back after the backup, and is again; the reason is lost"
