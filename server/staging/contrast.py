"""Difference-in-differences, with the robot as the unit.

Under the old policy a robot would now succeed at its own past odds, times a factor that the
controls show. The loss is that rate less the observed one, averaged over the stage's robots. It is
tested by a quasi-likelihood score test, whose variance has four parts: chance in the episodes, the
robots' drift as seen among the controls, differences between robots in the policy's effect, and
the error in the past rates and in the factor.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # which loads its parts on first use

from covey.core.values import Array

# Standard deviations on the logit, for what the reports at hand are too few to show.
_DAILY = 0.2  # of one robot from day to day
_FLEET = 0.5  # of the whole fleet, when there are no controls
_EFFECT, _EFFECT_SHARE = 0.2, 1 / 3  # of the effect: this, or this share of the past rates'
_PRIOR_ROBOTS = 4  # that those assumptions weigh as much as
_MOST_PRIOR_EPISODES = 50.0
_SMALLEST_RATE = 1e-6


@dataclass(frozen=True)
class Rate:
    """One value for each robot."""

    good: Array
    episodes: Array
    days: Array


class Contrast:
    """Compares the robots that are `trying` a policy with their own past and with the controls.

    Every robot has episodes `after`, and at least one is `trying`. It may have none `before`.
    """

    def __init__(self, before: Rate, after: Rate, trying: Array) -> None:
        past, past_variance = _shrunk(before)
        odds, observed = scipy.special.logit(past), after.good / after.episodes
        control = ~trying & (before.episodes > 0)
        self.controls = int(control.sum())
        self._past = odds
        if not self.controls:
            control = ~trying
        shift, weights = 0.0, 1 / (1 / after.episodes[control] + 0.02)  # a busy robot is still one
        if control.any():
            total = after.episodes[control].sum()
            rate = (total * np.average(observed[control], weights=weights) + 0.5) / (total + 1)
            shift = _shift(odds[control], rate, weights)
        expected = np.clip(scipy.special.expit(odds + shift), _SMALLEST_RATE, 1 - _SMALLEST_RATE)
        slope = expected * (1 - expected)
        inherited = past_variance * (slope / (past * (1 - past))) ** 2
        drift = _DAILY**2 * (1 / after.days + 1 / np.maximum(before.days, 1))
        variance = slope / after.episodes + slope**2 * drift + inherited
        self._dispersion = _dispersion((observed - expected)[control], variance[control])
        shift_variance = _FLEET**2
        if control.any():
            shift_variance = self._dispersion * (weights**2 @ variance[control])
            shift_variance /= (weights @ slope[control]) ** 2

        self._odds, self._observed = (odds + shift)[trying], observed[trying]
        self._episodes, self._drift = after.episodes[trying], drift[trying]
        self._inherited, self._expected = inherited[trying], expected[trying]
        self._common = float(slope[trying].mean() ** 2 * shift_variance)
        self._effect = max(_EFFECT, _EFFECT_SHARE * float(odds.std())) ** 2
        self._freedom = _PRIOR_ROBOTS + len(self._observed) - 1 + max(int(control.sum()) - 1, 0)
        self.expected, self.observed = float(self._expected.mean()), float(self._observed.mean())
        self.loss = self.expected - self.observed
        fitted = self._rates(self.loss)
        self._scatter = 1.0  # until the next line has measured it
        self._scatter = _dispersion(self._observed - fitted, self._variances(fitted))

    def quantile(self, level: float) -> float:
        return -float(scipy.special.stdtrit(self._freedom, level))

    def error(self, loss: float, longer: float = 1.0) -> float:
        """The estimate's standard error, if this is the true loss and the stage lasts `longer`."""
        variances = self._variances(self._rates(loss), longer)
        return math.sqrt(variances.mean() / len(variances) + self._common / longer)

    def local_margin(self, margin: float) -> float:
        """What these robots would lose today under a policy that costs the fleet `margin`.

        Robots that always succeed, or never do, and good days, show less than the fleet would lose.
        """
        rate = float(scipy.special.expit(self._past).mean())
        effect = _shift(self._past, max(rate - margin, rate / 10))
        return min(margin, self.expected - float(scipy.special.expit(self._odds + effect).mean()))

    def rules_out(self, margin: float, loss: float | None = None) -> float:
        """By how many standard errors the loss lies under the fleet's margin."""
        local = self.local_margin(margin)
        return (local - (self.loss if loss is None else loss)) / self.error(local)

    def exceeds(self, margin: float) -> float:
        """By how many it lies over this one. A rare failure's variance is taken as observed."""
        return (self.loss - margin) / max(self.error(margin), self.error(self.loss))

    def each_exceeds(self, margin: float) -> Array:
        """The same for each robot by itself, against chance and drift alone."""
        rates = np.clip(self._expected - margin, 0.05, 0.95)
        slope = rates * (1 - rates)
        variance = slope / self._episodes + slope**2 * self._drift + self._inherited
        losses = self._expected - self._observed
        return np.asarray((losses - margin) / np.sqrt(self._dispersion * variance + self._common))

    def _rates(self, loss: float) -> Array:
        least = 0.5 / (self._episodes.sum() + 1)
        rate = min(max(self.expected - loss, least), 1 - least)
        return np.asarray(scipy.special.expit(self._odds + _shift(self._odds, rate)))

    def _variances(self, rates: Array, longer: float = 1.0) -> Array:
        slope = rates * (1 - rates)
        own = (slope / self._episodes + slope**2 * self._drift) / longer + self._inherited
        return np.asarray(self._scatter * (self._dispersion * own + slope**2 * self._effect))


def ratio(before: Array, after: Array, trying: Array, level: float) -> tuple[float, float] | None:
    """The factor by which a positive amount grew beside the controls', and its lower bound."""
    known = (before > 0) & (after > 0)
    changes, in_trial = np.log(after[known] / before[known]), trying[known]
    trial, control = changes[in_trial], changes[~in_trial]
    if not len(trial) or len(control) < 2:
        return None
    freedom = len(changes) - 2
    squares = len(trial) * trial.var() + len(control) * control.var()
    error = math.sqrt(squares / freedom * (1 / len(trial) + 1 / len(control)))
    change = float(trial.mean() - control.mean())
    return math.exp(change), math.exp(change + float(scipy.special.stdtrit(freedom, level)) * error)


def _shrunk(rate: Rate) -> tuple[Array, Array]:
    """Each robot's past rate and its variance, under a beta prior that is fitted to the fleet."""
    known = rate.episodes > 0
    mean, strength = 0.5, 2.0
    if known.any():
        episodes = rate.episodes[known]
        rates, total = rate.good[known] / episodes, episodes.sum()
        mean = (total * rates.mean() + 0.5) / (total + 1)
        between = rates.var(ddof=1) if len(rates) > 1 else 0.0
        strength = min(max(mean * (1 - mean) / (between + 1e-12) - 1, 1.0), _MOST_PRIOR_EPISODES)
    past = (rate.good + strength * mean) / (rate.episodes + strength)
    past = np.clip(past, _SMALLEST_RATE, 1 - _SMALLEST_RATE)
    return past, past * (1 - past) / (rate.episodes + strength + 1)


def _dispersion(residuals: Array, variances: Array) -> float:
    """How much more robots differ than the model says. They are never taken to differ less."""
    if len(residuals) < 2:
        return 1.0
    squares = float((residuals**2 / variances).sum())
    return max((_PRIOR_ROBOTS + squares) / (_PRIOR_ROBOTS + len(residuals) - 1), 1.0)


def _shift(odds: Array, rate: float, weights: Array | None = None) -> float:
    """What must be added to every logit to give this mean rate."""
    rate = min(max(rate, _SMALLEST_RATE), 1 - _SMALLEST_RATE)
    shares = np.full(len(odds), 1 / len(odds)) if weights is None else weights / weights.sum()
    logit, expit = scipy.special.logit, scipy.special.expit
    least, most = logit(rate) - odds.max() - 1e-3, logit(rate) - odds.min() + 1e-3

    def excess(shift: float) -> float:
        return float(shares @ expit(odds + shift) - rate)

    return float(scipy.optimize.brentq(excess, least, most, xtol=1e-6))
