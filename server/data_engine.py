"""Replay the fleet's clips, and validate candidates in the conditions that they reveal."""

from dataclasses import dataclass

from sqlalchemy import select

from covey.core.consent import Purpose
from covey.core.progress import Progress, silent
from covey.server import clips, releases, tables
from covey.server.fleet import Fleet
from covey.server.roster import consenting_robots, owner_of
from covey.simulation import replay, validation
from covey.simulation.replay import Fit
from covey.simulation.robot import load_robot
from covey.simulation.verdicts import Validation


@dataclass(frozen=True)
class UsableClip:
    robot: str
    sha256: str
    fit: Fit | None


def usable_clips(fleet: Fleet) -> list[UsableClip]:
    """Those whose owner still consents."""
    with fleet.transaction() as ledger:
        robots, table = consenting_robots(ledger.connection, Purpose.CLIPS), tables.clips
        rows = ledger.connection.execute(select(table).order_by(table.c.robot, table.c.day))
        return [
            UsableClip(row.robot, row.sha256, Fit.model_validate(row.fit) if row.fit else None)
            for row in rows
            if row.robot in robots
        ]


def fit_new_clips(fleet: Fleet, progress: Progress = silent) -> None:
    robot = load_robot(fleet.settings.simulated_as)
    new = [each for each in usable_clips(fleet) if each.fit is None]
    for done, each in enumerate(new, start=1):
        fit = replay.fit(robot, clips.read(fleet, each.robot, each.sha256))
        with fleet.transaction() as ledger:
            row = tables.clips.update().filter_by(sha256=each.sha256)
            if ledger.connection.execute(row.values(fit=fit.model_dump())).rowcount:
                owner = owner_of(ledger.connection, each.robot)
                ledger.append("clip.replayed", owner, clip=each.sha256)
        progress("Replaying clips", done, len(new))


def validate(
    fleet: Fleet, candidate: bytes, seed: int, episodes: int, progress: Progress = silent
) -> Validation:
    """Compare a candidate with the policy in production, on `episodes` at each site."""
    field = [each.fit.conditions for each in usable_clips(fleet) if each.fit and each.fit.explains]
    robot, current = load_robot(fleet.settings.simulated_as), releases.production_policy(fleet)
    result = validation.Trial(robot, current, field, seed, episodes).validate(candidate, progress)
    with fleet.transaction() as ledger:
        gates = {gate.name: gate.passed for gate in result.gates}
        ledger.append("policy.validated", policy_sha256=result.candidate_sha256, gates=gates)
    return result
