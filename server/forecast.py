"""What a run would involve, before any robot is asked."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from covey.core.errors import InputError, RefusedError
from covey.core.policy.spend import Composed, Spend
from covey.core.system.files import check, load_toml
from covey.core.values import Value
from covey.privacy.dp.composition import compose, cost
from covey.privacy.dp.plan import LARGEST_EPSILON, SMALLEST_COHORT, Guarantee, Plan
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.lineage import Ancestry
from covey.server.robots import presence, roster, versions
from covey.server.runs import Run, accountant, defaults, starting
from covey.server.runs.execution import submit
from covey.server.staging import production, reports
from covey.server.training import power
from covey.server.training.federated_run import quorum
from covey.server.training.power import TrainingPower
from covey.server.training.run_file import RunFile
from covey.server.training.settings import RunSettings

_ASSUMED_ROUND_S = 60.0  # until the fleet has finished a round


class Forecast(Value):
    eligible: tuple[str, ...]
    left_out: dict[str, int]  # by the reason
    ready_now: int
    ready_by_hour: tuple[int, ...]  # in UTC, over the last two weeks
    to_begin: int  # robots that must be ready at once
    quorum: int  # of a round
    privacy: Spend | None
    composed_privacy: Composed  # with the runs that its policy would descend from
    round_s: float
    round_measured: bool
    expected_hours: float | None  # none if the hours of too few robots overlap
    too_small: str | None
    warnings: tuple[str, ...]
    episodes: str  # which of a robot's take part
    budget_left: float | None  # the mean share, among the eligible robots that report it
    budgets_known: int
    task: str | None = None
    trains: str | None = None  # which weights, and how many
    training: TrainingPower | None = None

    def require_enough(self) -> None:
        if self.too_small:
            text = f"the fleet is too small: {self.too_small}"
            if reasons := [f"{count} {reason}" for reason, count in self.left_out.items()]:
                text += f". It leaves out {', '.join(reasons)}"
            raise RefusedError(text)


def read_run(path: Path | None, sites: Sequence[str] = (), hardware: Sequence[str] = ()) -> RunFile:
    """Read a training run's file, or take the defaults if `path` is None.

    `sites` and `hardware` replace those that the file selects. Raises `InputError` for a bad key.

        run = read_run(Path("run.toml"), sites=["depot"])
    """
    fields = load_toml(path) if path else {}
    chosen = {key: names for key, names in (("sites", sites), ("hardware", hardware)) if names}
    if chosen and isinstance(fields.setdefault("select", {}), dict):
        fields["select"] |= chosen
    return check(RunFile, fields, path or "the options")


def require_stated(path: Path) -> None:
    """Refuse a run file that says nothing. It may have been emptied or misnamed by mistake."""
    if not load_toml(path).keys() - {"format"}:
        raise InputError(
            f"{path}: it sets nothing, so the run would spend epsilon {LARGEST_EPSILON:g}, "
            f"an episode's whole budget. If you mean that, write `privacy.epsilon = "
            f"{LARGEST_EPSILON:g}` in it, or give no file"
        )


def start(fleet: Fleet, run: RunFile, *, scheduled: bool = False, start: int | None = None) -> Run:
    """Queue a training run for the server to carry out, and return its record.

    It starts from the policy in production, or from the candidate of the run numbered `start`.
    `scheduled` marks one that the schedule began. Raises `RefusedError` if the fleet is too small.

        run = runs.follow(fleet, start(fleet, read_run(Path("run.toml"))).id)
    """
    origin = runs.starting_point(fleet, start, run.select).policy_sha256 if start else None
    forecast(fleet, run, policy_sha256=origin).require_enough()
    return submit(fleet, run, scheduled=scheduled, start=start)


def forecast(
    fleet: Fleet, run: RunFile, without: Collection[str] = (), *, policy_sha256: str | None = None
) -> Forecast:
    """Say which robots a training run would ask, what it would spend, and what it could learn.

    `without` names robots to leave out. `policy_sha256` is the policy that it would start from, by
    default the one in production. Raises `InputError` for an unknown site or hardware model, and if
    the run cannot train that policy.

        forecast(fleet, read_run(Path("run.toml"))).privacy
    """
    roster.check_selection(fleet, run.select)
    with fleet.reading() as connection:
        current = production.in_production(connection, run.select)
    if origin := policy_sha256 or (current.policy_sha256 if current else ""):
        run, policy = starting.prepared(fleet, run, starting.file_with_hash(fleet, origin))
        trains = starting.describe_weights(run, policy.architecture)
    else:
        run, trains = defaults.for_fleet(fleet, run), None
    estimate, plan = forecast_cohort(fleet, run, run.plan, without)
    too_small, warnings = estimate.too_small, list(estimate.warnings)
    try:
        run.configured_strategy.check_cohort(run.strategy.name, plan.cohort)
    except RefusedError as error:
        too_small = too_small or str(error)
    if run.weeks > 4:
        days = 7 * run.weeks
        warnings.append(f"weeks = {run.weeks} needs robots whose logs.keep_days is {days} or more")
    if too_small is None:
        warnings += power.warnings(plan, len(estimate.eligible))
    with fleet.reading() as connection:
        composed = accountant.of_policy(Ancestry(connection), origin, estimate.privacy)
    changes = {
        "trains": trains,
        "too_small": too_small,
        "warnings": tuple(warnings),
        "task": run.task.name,
        "training": power.analyse(run, plan),
        "composed_privacy": composed,
    }
    return estimate.model_copy(update=changes)


def forecast_cohort(
    fleet: Fleet, run: RunSettings, plan_for: Callable[[int], Plan], without: Collection[str] = ()
) -> tuple[Forecast, Plan]:
    """The part of a forecast that every kind of run has, and the plan of a likely cohort."""
    now = fleet.clock.now()
    purpose = plan_for(run.cohorts.size or SMALLEST_COHORT).purpose
    with fleet.reading() as connection:
        everyone = [robot for robot in roster.enrolled(connection) if not robot.dismissal]
        check_ins = presence.latest(connection)
        consenting = roster.consenting(connection, now, purpose, run.select)
        monitored = reports.monitored(connection, now)
    up_to_date = [job.name for job in versions.can_run_jobs(consenting)]
    roster.check_selection(fleet, run.select)
    eligible = [robot for robot in up_to_date if robot not in without]
    selected = [robot for robot in everyone if robot.is_in(run.select)]
    isolated = sum(robot.isolated for robot in selected)
    left_out = {
        "not selected": len(everyone) - len(selected),
        "isolated": isolated,
        f"without consent to {purpose}": len(selected) - isolated - len(consenting),
        versions.LEFT_OUT: len(consenting) - len(up_to_date),
        "with the subject's data": len(up_to_date) - len(eligible),
    }
    rows = [check_ins[name] for name in eligible if name in check_ins]
    usual = [presence.usual_hours(row.ready_hours) for row in rows]
    by_hour = [sum(hour in hours for hours in usual) for hour in range(24)]
    plan, to_begin = plan_for(run.cohorts.size or len(eligible) or 1), quorum(run, len(eligible))
    round_s = _measured_round_s(fleet)
    work_s = (round_s or _ASSUMED_ROUND_S) * (plan.sums - run.retries)
    from_now = by_hour[now.hour :] + by_hour[: now.hour]
    tenths = [row.budget_tenths for row in rows if row.robot in monitored]
    tenths = [share for share in tenths if share is not None]
    affordability = accountant.affordability(fleet, plan, eligible)
    estimate = Forecast(
        eligible=tuple(eligible),
        left_out={reason: count for reason, count in left_out.items() if count},
        ready_now=sum(row.ready and presence.is_online(fleet, row.time) for row in rows),
        ready_by_hour=tuple(by_hour),
        to_begin=to_begin,
        quorum=plan.survivors,
        privacy=plan.spend(),
        composed_privacy=compose([plan.spend()]),
        round_s=round_s or _ASSUMED_ROUND_S,
        round_measured=bool(round_s),
        expected_hours=expected_hours(from_now, to_begin, plan.survivors, work_s / 3600),
        too_small=_too_small(run, plan, len(eligible)) or affordability.refusal,
        warnings=(*_warnings(plan), *filter(None, [affordability.doubt])),
        episodes=f"{run.filter}, the newest {run.episodes:,} of each robot",
        budget_left=fmean(tenths) / 10 if tenths else None,
        budgets_known=len(tenths),
    )
    return estimate, plan


def expected_hours(ready: Sequence[int], to_begin: int, quorum: int, work: float) -> float | None:
    """`ready` counts robots in each of the next 24 hours, and `work` is in hours."""
    first = next((hour for hour, count in enumerate(ready) if count >= to_begin), None)
    usable = [hour for hour in range(24) if ready[(hour + (first or 0)) % 24] >= quorum]
    if first is None or not usable:
        return None
    whole = math.ceil(work) - 1
    days, last = divmod(whole, len(usable))
    return first + 24 * days + usable[last] + work - whole


def _too_small(run: RunSettings, plan: Plan, eligible: int) -> str | None:
    size, may = run.cohorts.size, "train" if plan.rounds else "take part"
    if eligible < (needed := (size or 1) * run.cohorts.buffer):
        return f"{eligible} robots may {may}, and this run takes {needed}"
    if not size and plan.secure and eligible < SMALLEST_COHORT:
        remedy = 'Set mode = "local" under [privacy]; or lower their floors, and set cohorts.size'
        if not plan.rounds:
            remedy = "Choose the mode local; or lower their floors, and give a cohort size"
        return (
            f"{eligible} robots may {may}, and by default each declines a secure sum of fewer than "
            f"{SMALLEST_COHORT}. {remedy}"
        )
    return None


def _warnings(plan: Plan) -> Iterator[str]:
    """The server does not know the robots' floors."""
    spend = plan.spend()
    too_costly = cost(spend) > Guarantee(epsilon=LARGEST_EPSILON).cost * (1 + 1e-9)
    if too_costly or plan.mode == "central":
        yield (
            f"by default a robot declines all but distributed or local noise at epsilon "
            f"{LARGEST_EPSILON:g} or less for each episode; see [floor] in robot.toml"
        )


def _measured_round_s(fleet: Fleet) -> float | None:
    """The median of the latest run that has one, which leaves out the waits between windows."""
    for run in reversed(runs.listed(fleet)):
        sums = run.checkpoint.history if run.checkpoint else ()
        times = [record.time for record in sums if record.cohort == 0 and not record.failure]
        if gaps := [(later - first).total_seconds() for first, later in pairwise(times)]:
            return median(gaps)
    return None
