"""Many rollouts over a statistical fleet, with the server's own choice of robots and its judge."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from covey.core.values import Array, Value
from covey.server.settings.rollout import Rules, Stage
from covey.server.staging.canary_selection import CanaryCandidate, pick
from covey.server.staging.interim_analysis import StageEvidence, Tally, analyse_stage
from covey.server.staging.judge import Situation, Verdict, judge

SITES = {
    100: (25, 18, 13, 10, 9, 7, 6, 5, 4, 3),
    40: (12, 9, 7, 5, 4, 3),
    12: (5, 4, 3),
}
WEEK = 7

Judge: TypeAlias = Callable[[Rules, Stage, StageEvidence, int], Verdict | None]
"""The verdict on a stage after so many days, or None if it needs a person."""


@dataclass(frozen=True, kw_only=True)
class FleetModel:
    """The spreads are standard deviations on the logit."""

    sites: tuple[int, ...] = SITES[100]
    episodes: int = 30  # a day
    success: float = 0.85
    history_days: int = 14
    site: float = 0.5
    robot: float = 0.3
    robot_day: float = 0.2
    site_day: float = 0.1
    fleet_day: float = 0.15
    policy_by_site: float = 0.2
    shift: float = 0.4  # of the whole fleet, for good, on the day of the release


class Shares(Value):
    """Of the rollouts. Nobody approves anything, so one that needs a person is rolled back."""

    passed_canary: float
    production: float
    production_in_a_week: float
    rolled_back: float
    of_which_undecided: float


def covey_judge(rules: Rules, stage: Stage, evidence: StageEvidence, day: int) -> Verdict | None:
    finding = analyse_stage(rules, stage, evidence, day)
    now = Situation(stage=stage, elapsed=timedelta(days=day), finding=finding, analyses=day)
    decision = judge(rules, now)
    return None if decision.needs_person else decision.verdict


def simulate(
    model: FleetModel,
    loss: float,
    seeds: Iterable[int],
    decide: Judge = covey_judge,
    rules: Rules = Rules(),  # noqa: B008
) -> Shares:
    """Estimate how often a rollout would promote or roll back a policy, on a statistical fleet.

    `loss` is the drop in mean success that the policy causes, as a share. One rollout runs for each
    of the `seeds`, judged by `decide` under `rules`. Returns the share that ended in each way.

        simulate(FleetModel(sites=(12, 9, 7)), 0.1, range(100)).production
    """
    results = [_roll_out(_Fleet(model, loss, seed), f"{seed}", decide, rules) for seed in seeds]
    verdicts = Counter(verdict for _, verdict, _ in results)
    within_a_week = sum(verdict is Verdict.PROMOTE and days <= WEEK for _, verdict, days in results)
    return Shares(
        passed_canary=sum(stage is Stage.BETA for stage, _, _ in results) / len(results),
        production=verdicts[Verdict.PROMOTE] / len(results),
        production_in_a_week=within_a_week / len(results),
        rolled_back=(verdicts[Verdict.ROLL_BACK] + verdicts[None]) / len(results),
        of_which_undecided=verdicts[None] / len(results),
    )


def _roll_out(
    fleet: "_Fleet", salt: str, decide: Judge, rules: Rules
) -> tuple[Stage, Verdict | None, int]:
    """Its last stage, that stage's verdict, and the days that it took."""
    before, names, days = fleet.past, list[str](), 0
    rates = (before.successes / before.episodes).tolist()
    candidates = [CanaryCandidate(str(i), str(fleet.site[i]), rate) for i, rate in enumerate(rates)]
    for stage in Stage.CANARY, Stage.BETA:
        names = pick(rules, stage, candidates, len(candidates), salt, names)
        trying = np.isin(np.arange(len(candidates)), list(map(int, names)))
        successes, day = np.zeros(len(candidates)), 0
        verdict: Verdict | None = Verdict.WAIT
        while verdict is Verdict.WAIT:
            successes, day, days = successes + fleet.run_day(trying), day + 1, days + 1
            evidence = StageEvidence(before, fleet.tally(successes, day), trying)
            verdict = decide(rules, stage, evidence, day)
        if verdict is not Verdict.PROMOTE:
            break
    return stage, verdict, days


class _Fleet:
    def __init__(self, model: FleetModel, loss: float, seed: int) -> None:
        self._model, self._rng = model, np.random.default_rng(seed)
        self.site = np.repeat(np.arange(len(model.sites)), model.sites)
        spread = np.hypot.reduce(
            [model.site, model.robot, model.robot_day, model.site_day, model.fleet_day]
        )
        old = _centre(model.success, spread)
        effect = _centre(model.success - loss, np.hypot(spread, model.policy_by_site)) - old
        self._logits = old + self._by_site(model.site) + self._by_robot(model.robot)
        self._effect = effect + self._by_site(model.policy_by_site)
        nobody = np.zeros(len(self.site), dtype=bool)
        history = np.sum([self.run_day(nobody) for _ in range(model.history_days)], axis=0)
        self.past = self.tally(history, model.history_days)
        self._logits += self._rng.normal(0, model.shift)

    def run_day(self, trying: Array) -> Array:
        model = self._model
        shared = self._by_site(model.site_day) + self._rng.normal(0, model.fleet_day)
        odds = self._logits + shared + self._by_robot(model.robot_day) + trying * self._effect
        return self._rng.binomial(model.episodes, expit(odds))

    def tally(self, successes: Array, days: int) -> Tally:
        per_robot = np.full(len(self.site), float(days))
        episodes = per_robot * self._model.episodes
        return Tally(days=per_robot, episodes=episodes, successes=successes, falls=0 * per_robot)

    def _by_site(self, spread: float) -> Array:
        return self._rng.normal(0, spread, len(self._model.sites))[self.site]

    def _by_robot(self, spread: float) -> Array:
        return self._rng.normal(0, spread, len(self.site))


@cache
def _centre(success: float, spread: float) -> float:
    """The mean logit that gives this mean rate."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    weights = weights / weights.sum()
    return float(brentq(lambda logit: weights @ expit(logit + spread * nodes) - success, -20, 20))
