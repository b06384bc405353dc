"""Sum up a day's episodes for the fleet. A shadow is run here, far from the control loop."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import groupby

import numpy as np

from covey.client.directory import RobotState
from covey.client.storage.episodes import StoredEpisode
from covey.client.updates.slots import Slots
from covey.core import signals
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED, Episode
from covey.core.errors import InputError, RefusedError
from covey.core.inference.network import GraphRunError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import MOST_KINDS, FailureCount, HealthReport, ShadowReport
from covey.core.runtime import PolicyRuntime
from covey.core.signals import JOINT_TORQUE, JOINT_VELOCITY, Signal, Signals
from covey.core.values import Array

POWER = "power_w"  # as the robot measures it. Without it, the joints' work stands in
_AGREEMENT = 0.25  # of the spread of the running policy's actions in the episode
_SHADOW_STEPS = 50_000  # a day, which bounds the cost
_SHADOW_STEPS_WITH_CAMERAS = 5_000
_STRETCH_S = 120.0
_LONGEST_STEP_S = 1.0
_MOST_ENERGY_J = 1e12


class DaySums:
    """Adds up the episodes that one policy ran in one day."""

    def __init__(self, contract: PolicyContract, shadow: PolicyRuntime | None) -> None:
        self._contract, self._shadow, self._shadowed_steps = contract, shadow, 0
        self._counts, self._kinds = Counter[str](), Counter[str]()
        self._energies_j: list[float] = []
        self._shadowed: list[ShadowReport] = []

    def add(self, episode: Episode) -> None:
        """A log that cannot show a fall or a takeover is left out: it must not pass for success."""
        channels, contract = episode.channels, self._contract
        if not channels.keys() >= {OPERATOR, *(limit.channel for limit in contract.fall_limits)}:
            return
        fell, helped = bool(contract.fallen(channels).any()), channels[OPERATOR][:, 0] != 0
        self._counts.update(
            episodes=1,
            successes=int(bool(episode.header.succeeded) and not fell and not helped.any()),
            falls=int(fell),
            interventions=int((np.diff(helped.astype(int), prepend=0) > 0).sum()),
        )
        self._kinds.update(episode.header.failures)
        if episode.header.energy_j is not None:
            self._energies_j.append(episode.header.energy_j)
        if self._shadow:
            self._run_shadow(self._shadow, episode)

    def _run_shadow(self, shadow: PolicyRuntime, episode: Episode) -> None:
        """An episode without the shadow's pictures is no evidence, for it or against it."""
        has_pictures = all(camera.name in episode.channels for camera in shadow.cameras)
        most_steps = _SHADOW_STEPS_WITH_CAMERAS if shadow.cameras else _SHADOW_STEPS
        if has_pictures and self._shadowed_steps < most_steps:
            self._shadowed_steps += len(episode.channels[OPERATOR])
            self._shadowed.append(shadowing(shadow, episode))

    def report(self, day: date, policy_sha256: str) -> HealthReport | None:
        if not self._counts:
            return None
        kinds = sorted(self._kinds.most_common(MOST_KINDS))
        return HealthReport(
            day=day,
            policy_sha256=policy_sha256,
            energy_j=float(f"{np.mean(self._energies_j):.3g}") if self._energies_j else None,
            failures=tuple(FailureCount(kind=kind, episodes=count) for kind, count in kinds),
            shadow=ShadowReport.total(self._shadowed) if self._shadowed else None,
            **self._counts,
        )


def finished_days(
    logs: Sequence[StoredEpisode],
    contract: PolicyContract,
    today: date,
    slots: Slots,
    state: RobotState,
) -> Iterator[tuple[int, list[HealthReport]]]:
    """The number of each day's last log, with the day's report on each policy.

    A day that is still to come was dated by a wrong clock, and holds up no other.
    """
    for day, group in groupby(_readable(logs), key=lambda pair: pair[1].header.day):
        if day == today:
            return
        shadow, sums = shadow_of(slots), dict[str, DaySums]()
        for log, episode in group:
            policy = None if episode.header.demonstration else episode.header.policy_sha256
            if policy and log.serves(state, Purpose.MONITORING):
                sums.setdefault(policy, DaySums(contract, shadow)).add(episode)
        reports = [day_sums.report(day, policy) for policy, day_sums in sums.items()]
        yield log.number, [report for report in reports if report]


def _readable(logs: Sequence[StoredEpisode]) -> Iterator[tuple[StoredEpisode, Episode]]:
    """An episode without a date belongs to no day, and must not part one day's logs in two."""
    for log in logs:
        try:
            if log.header.is_dated:
                yield log, log.read()
        except InputError as error:
            logging.getLogger(__name__).warning("skipped: %s", error)


def shadow_of(slots: Slots) -> PolicyRuntime | None:
    """A shadow that does not load is silent, and holds up nothing else."""
    try:
        return slots.shadow_runtime()
    except (OSError, InputError, RefusedError) as error:
        logging.getLogger(__name__).warning("the shadow is not run: %s", error)
        return None


def shadowing(shadow: PolicyRuntime, episode: Episode) -> ShadowReport:
    """Play the shadow through the episode from its start, as its state and chunks need."""
    channels, report = episode.channels, ShadowReport(policy_sha256=shadow.sha256, episodes=1)
    applied, helped = channels[ACTION], channels[OPERATOR][:, 0] != 0
    running = channels.get(PROPOSED, applied)
    running = running if running.shape == applied.shape else applied
    whole = np.isfinite(np.hstack([channels[OBSERVATION], applied, running])).all(axis=1)
    applied, running, helped = (values[whole] for values in (applied, running, helped))
    if not whole.any():
        return report
    try:
        wanted = shadow.play(channels)[whole]
    except GraphRunError:
        wanted = np.full(applied.shape, np.nan)
    except InputError as error:  # the episode's fault, such as pictures that do not decode
        logging.getLogger(__name__).warning("the shadow is not run: %s", error)
        return report
    if wanted.shape != applied.shape or not np.isfinite(wanted).all():
        return report.model_copy(update={"faults": 1})
    spread = math.sqrt(running.var(axis=0).sum())
    near = np.linalg.norm(wanted - running, axis=1) <= _AGREEMENT * spread + 1e-6
    counts = {"steps": int((~helped).sum()), "agreed": int(near[~helped].sum())}
    if helped.any() and (running[helped] != applied[helped]).any():  # else no proposal was logged
        new, old = (
            np.square(actions - applied, dtype=float)[helped].sum() for actions in (wanted, running)
        )
        counts |= {"closer": int(new < old), "further": int(new > old)}
    return report.model_copy(update=counts)


class EnergyMeter:
    """Energy over stretches of a log, asked for in order."""

    def __init__(self, log: Signals) -> None:
        self._log, self._until_s = log, -math.inf
        self._power = Signal(np.zeros(0), np.zeros(0))

    def energy_j(self, start_s: float, end_s: float) -> float | None:
        if end_s > self._until_s:
            self._until_s = max(end_s, start_s + _STRETCH_S)
            self._power = self._read(start_s, self._until_s)
        rows = slice(*self._power.time_s.searchsorted([start_s, end_s]))
        time_s, power_w = self._power.time_s[rows], self._power.values[rows]
        steps_j = power_w[:-1] * np.minimum(np.diff(time_s), _LONGEST_STEP_S)
        total_j = float(np.nansum(steps_j))
        return total_j if 0 < total_j <= _MOST_ENERGY_J else None

    def _read(self, start_s: float, end_s: float) -> Signal:
        channels = self._log.channels
        if POWER in channels:
            power = signals.read(self._log, POWER, start_s, end_s)
            return Signal(power.time_s, _total(power.values))
        if JOINT_TORQUE in channels and JOINT_VELOCITY in channels:
            torque = signals.read(self._log, JOINT_TORQUE, start_s, end_s)
            speed = signals.read(self._log, JOINT_VELOCITY, start_s, end_s)
            if len(speed.time_s) and speed.values.shape[1] == torque.values.shape[1]:
                rows = np.maximum(speed.time_s.searchsorted(torque.time_s, side="right") - 1, 0)
                power_w = torque.values.astype(float) * speed.values[rows]
                return Signal(torque.time_s, _total(power_w))
        return Signal(np.zeros(0), np.zeros(0))


def _total(power_w: Array) -> Array:
    return np.asarray(np.abs(power_w, dtype=float).sum(axis=1))
