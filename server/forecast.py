"""What a run would involve, before any robot is asked."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

from covey.core.consent import Purpose
from covey.core.errors import InputError, RefusedError
from covey.core.files import check, load_toml
from covey.core.spend import Spend
from covey.core.values import Value
from covey.privacy.plan import LARGEST_EPSILON, SMALLEST_COHORT
from covey.server import presence, roster, runs
from covey.server.fleet import Fleet
from covey.server.robots import versions
from covey.server.runs import Run
from covey.server.selection import Selection
from covey.server.training.execution import submit
from covey.server.training.rounds import quorum
from covey.server.training.run_file import RunFile

_ASSUMED_ROUND_S = 60.0  # until the fleet has finished a round


class Forecast(Value):
    eligible: tuple[str, ...]
    left_out: dict[str, int]  # by the reason
    ready_now: int
    ready_by_hour: tuple[int, ...]  # in UTC, over the last two weeks
    to_begin: int  # robots that must be ready at once
    quorum: int  # of a round
    privacy: Spend | None
    round_s: float
    round_measured: bool
    expected_hours: float | None  # none if the hours of too few robots overlap
    too_small: str | None
    warnings: tuple[str, ...]


def read_run(path: Path, sites: Sequence[str] = (), hardware: Sequence[str] = ()) -> RunFile:
    fields = load_toml(path)
    chosen = {key: names for key, names in (("sites", sites), ("hardware", hardware)) if names}
    if chosen and isinstance(fields.setdefault("select", {}), dict):
        fields["select"] |= chosen
    return check(RunFile, fields, path)


def start(fleet: Fleet, run: RunFile, *, scheduled: bool = False, start: int | None = None) -> Run:
    """From the policy in production, or from the candidate of the run `start`."""
    if reason := forecast(fleet, run).too_small:
        raise RefusedError(f"the fleet is too small: {reason}")
    return submit(fleet, run, scheduled=scheduled, start=start)


def forecast(fleet: Fleet, run: RunFile, without: Collection[str] = ()) -> Forecast:
    with fleet.reading() as connection:
        everyone, seen = roster.enrolled(connection), presence.latest(connection)
        consenting = roster.consenting(connection, fleet.clock.now(), Purpose.TRAIN, run.select)
    willing = [each.name for each in versions.can_run_jobs(consenting)]
    check_selection(fleet, run.select)
    eligible = [each for each in willing if each not in without]
    chosen = [each for each in everyone if run.select.holds(each.site, each.hardware)]
    isolated = sum(each.isolated for each in chosen)
    left_out = {
        "not selected": len(everyone) - len(chosen),
        "isolated": isolated,
        "without consent to train": len(chosen) - isolated - len(consenting),
        versions.LEFT_OUT: len(consenting) - len(willing),
        "with the subject's data": len(willing) - len(eligible),
    }
    rows = [seen[name] for name in eligible if name in seen]
    usual = [presence.usual_hours(row.ready_hours) for row in rows]
    by_hour = [sum(hour in hours for hours in usual) for hour in range(24)]
    plan, to_begin = run.plan(run.cohorts.size or len(eligible) or 1), quorum(run, len(eligible))
    round_s, hour = _measured_round_s(fleet), fleet.clock.now().hour
    work_s = (round_s or _ASSUMED_ROUND_S) * (run.rounds + (run.held_out > 0))
    from_now = by_hour[hour:] + by_hour[:hour]
    return Forecast(
        eligible=tuple(eligible),
        left_out={reason: count for reason, count in left_out.items() if count},
        ready_now=sum(row.ready and presence.is_online(fleet, row.time) for row in rows),
        ready_by_hour=tuple(by_hour),
        to_begin=to_begin,
        quorum=plan.survivors,
        privacy=plan.spend(),
        round_s=round_s or _ASSUMED_ROUND_S,
        round_measured=bool(round_s),
        expected_hours=expected_hours(from_now, to_begin, plan.survivors, work_s / 3600),
        too_small=_too_small(run, len(eligible)),
        warnings=tuple(_warnings(fleet, run, set(eligible))),
    )


def check_selection(fleet: Fleet, selection: Selection) -> None:
    """A misspelt name must not pass for a part of the fleet with no robots."""
    with fleet.reading() as connection:
        sites = {each.site for each in roster.enrolled(connection)}
    _check_names("site", selection.sites, sites)
    _check_names("hardware model", selection.hardware, set(fleet.settings.hardware))


def expected_hours(ready: Sequence[int], to_begin: int, quorum: int, work: float) -> float | None:
    """`ready` counts robots in each of the next 24 hours, and `work` is in hours."""
    first = next((hour for hour, count in enumerate(ready) if count >= to_begin), None)
    usable = [hour for hour in range(24) if ready[(hour + (first or 0)) % 24] >= quorum]
    if first is None or not usable:
        return None
    whole = math.ceil(work) - 1
    days, last = divmod(whole, len(usable))
    return first + 24 * days + usable[last] + work - whole


def _too_small(run: RunFile, eligible: int) -> str | None:
    size = run.cohorts.size
    if eligible < (needed := (size or 1) * run.cohorts.buffer):
        return f"{eligible} robots may train, and this run takes {needed}"
    if not size and run.plan(eligible).secure and eligible < SMALLEST_COHORT:
        return (
            f"{eligible} robots may train, and by default each declines a secure sum of fewer than "
            f'{SMALLEST_COHORT}. Set mode = "local" under [privacy]; or lower their floors, and '
            "set size under [cohorts]"
        )
    return None


def _warnings(fleet: Fleet, run: RunFile, eligible: set[str]) -> Iterator[str]:
    """The server knows neither the robots' floors nor what their episodes have left."""
    guarantee = run.privacy
    if not guarantee or guarantee.mode == "central" or guarantee.epsilon > LARGEST_EPSILON:
        yield (
            f"by default a robot declines all but distributed or local noise at epsilon "
            f"{LARGEST_EPSILON:g} or less; see [floor] in robot.toml"
        )
    for earlier in reversed(runs.listed(fleet)):
        cohorts = earlier.checkpoint.cohorts if earlier.checkpoint else ()
        shared = eligible & {robot for each in cohorts for robot in each.heard}
        if shared and earlier.privacy:
            yield (
                f"run {earlier.id} of {earlier.created:%F} spent up to epsilon "
                f"{earlier.privacy.epsilon:g} on {len(shared)} of these robots. Episodes that "
                "cannot pay again are left out, and a robot with no others sends only noise"
            )
            return


def _measured_round_s(fleet: Fleet) -> float | None:
    """The median of the latest run that has one, which leaves out the waits between windows."""
    for run in reversed(runs.listed(fleet)):
        sums = run.checkpoint.history if run.checkpoint else ()
        times = [each.time for each in sums if each.cohort == 0 and not each.failure]
        if gaps := [(later - first).total_seconds() for first, later in pairwise(times)]:
            return median(gaps)
    return None


def _check_names(kind: str, given: Sequence[str], known: set[str]) -> None:
    if unknown := sorted(set(given) - known):
        raise InputError(
            f"the fleet has no {kind} {unknown[0]!r}; it has: {', '.join(sorted(known)) or 'none'}"
        )
