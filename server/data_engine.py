"""Replay the fleet's clips, and validate candidates in the conditions that they reveal."""

from dataclasses import dataclass
from datetime import date

from sqlalchemy import select

from covey.compliance import consent
from covey.core.consent import Purpose
from covey.core.errors import InputError
from covey.core.progress import Progress, silent
from covey.server import clips, releases, roster
from covey.server.fleet import Fleet
from covey.server.selection import EVERYONE, Selection
from covey.server.tables.clips import clips as clips_table
from covey.simulation import replay, validation
from covey.simulation.replay import Fit
from covey.simulation.robot import RobotKind, load_robot
from covey.simulation.verdicts import Validation


@dataclass(frozen=True)
class UsableClip:
    robot: str
    sha256: str
    day: date
    fit: Fit | None


def usable_clips(fleet: Fleet, selection: Selection = EVERYONE) -> list[UsableClip]:
    """Those whose subjects still consent, from robots that are not isolated."""
    with fleet.reading() as connection:
        willing, table = (
            consent.consenting(connection, fleet.clock.now(), Purpose.CLIPS),
            clips_table,
        )
        robots = {
            each.name
            for each in roster.enrolled(connection)
            if selection.holds(each.site, each.hardware) and not each.isolated
        }
        rows = connection.execute(select(table).order_by(table.c.robot, table.c.day)).all()
        return [
            UsableClip(row.robot, row.sha256, row.day, row.fit and Fit.model_validate(row.fit))
            for row in rows
            if row.robot in robots
            and willing.issuperset(roster.subjects_on(connection, row.robot, row.day))
        ]


def fit_new_clips(fleet: Fleet, progress: Progress = silent) -> None:
    robot = _simulated(fleet)
    new = [each for each in usable_clips(fleet) if each.fit is None]
    for done, each in enumerate(new, start=1):
        fit = replay.fit(robot, clips.read(fleet, each.robot, each.sha256))
        with fleet.transaction() as ledger:
            row = clips_table.update().filter_by(robot=each.robot, sha256=each.sha256)
            if ledger.connection.execute(row.values(fit=fit.model_dump())).rowcount:
                roster.note(ledger, "clip.replayed", each.robot, each.day, clip=each.sha256)
        progress("Replaying clips", done, len(new))


def validate(
    fleet: Fleet,
    candidate: bytes,
    seed: int,
    episodes: int,
    progress: Progress = silent,
    selection: Selection = EVERYONE,
) -> Validation:
    """Compare a candidate with the policy in production, on `episodes` at each site."""
    fits = [each.fit for each in usable_clips(fleet, selection)]
    field = [fit.conditions for fit in fits if fit and fit.explains]
    current = releases.policy(fleet, releases.production_version(fleet, selection))
    trial = validation.Trial(_simulated(fleet), current, field, seed, episodes)
    result = trial.validate(candidate, progress)
    with fleet.transaction() as ledger:
        gates = {gate.name: gate.passed for gate in result.gates}
        ledger.append("policy.validated", policy_sha256=result.candidate_sha256, gates=gates)
    return result


def _simulated(fleet: Fleet) -> RobotKind:
    if fleet.settings.simulated_as is None:
        raise InputError("this fleet has no simulator; set simulated_as in fleet.toml")
    return load_robot(fleet.settings.simulated_as)
