"""Faults of sensors and motors. They act between the policy and a world, so any robot has them.

- `delay_s` holds each action back. A fraction of a control step blends two actions.
- `sensor_noise` is the standard deviation of added noise, in the units that the network sees.
- `sensor_dropout` is the chance that the sensors repeat their last reading for `DROPOUT_S`.
- `weak_joint_strength` scales the distance from the joint `weak_joint` to its target.
- `stuck_joint` keeps the target at which it began. Below zero, no joint is stuck.

The whole part of a joint's condition is its index among the contract's actuators. The sensors are
the observation values that the world gives with noise, or all of them if it gives none.
A fault touches only the newest frame of a term with a history, and that frame then ages as it is.
"""

import numpy as np

from covey.core.episode import ACTION
from covey.core.policy.contract import PolicyContract, Source, Term
from covey.core.signals import JOINT_TARGET
from covey.core.values import Array
from covey.simulation.robot import Parameter, World
from covey.simulation.scenarios import Conditions

DROPOUT_S = 0.1
FAULTS = (
    Parameter("delay_s", nominal=0.0, low=0.0, high=1.0),
    Parameter("sensor_noise", nominal=0.0, low=0.0, high=10.0),
    Parameter("sensor_dropout", nominal=0.0, low=0.0, high=1.0),
    Parameter("weak_joint", nominal=0.0, low=0.0, high=1000.0),
    Parameter("weak_joint_strength", nominal=1.0, low=0.0, high=1.0),
    Parameter("stuck_joint", nominal=-1.0, low=-1.0, high=1000.0),
)
_NOMINAL = {fault.name: fault.nominal for fault in FAULTS}


def physical(conditions: Conditions) -> Conditions:
    """The conditions without the faults: those that the robot's own model and world take."""
    return {name: value for name, value in conditions.items() if name not in _NOMINAL}


class FaultInjector:
    """Wraps four of a world's methods to add faults. Until a slot has one, it changes nothing."""

    def __init__(self, world: World, contract: PolicyContract, rng: np.random.Generator) -> None:
        self._world, self._contract, self._parent_rng = world, contract, rng
        slots, actuators = len(world.steps), len(contract.actuators)
        self._faults = {name: np.full(slots, value) for name, value in _NOMINAL.items()}
        self._rng: np.random.Generator | None = None  # made for the first fault
        self._sensed: Array | None = None
        self._just_started = np.ones(slots, dtype=bool)
        self._stuck_actions = np.zeros((slots, actuators))
        self._sent = np.zeros((1, slots, actuators))  # newest first
        self._reading = np.zeros((slots, contract.observation_size), dtype=np.float32)
        self._dropped_out = np.zeros(slots, dtype=bool)
        self._scale, self._readings = contract.observation_scale, 0
        self._action_terms = [  # their columns, and how many steps ago each frame was sent
            (contract.columns(term.name), ages)
            for term in contract.observation
            if (ages := _action_ages(term, actuators))
        ]
        depth = max((ages[0] for _, ages in self._action_terms), default=1)
        self._chosen = np.zeros((depth, slots, actuators))  # as `_sent`, but zero before the start
        self._histories = [
            _frames(contract, term) for term in contract.observation if term.history > 1
        ]
        self._observed = self._previous = self._reading  # at this step, and at the one before

    def place(self, slots: Array, conditions: Conditions) -> None:
        self._world.place(slots, physical(conditions))
        for name, nominal in _NOMINAL.items():
            self._faults[name][slots] = value = conditions.get(name, nominal)
            if value != nominal and self._rng is None:
                (self._rng,) = self._parent_rng.spawn(1)
        depth = int(conditions.get("delay_s", 0) * self._contract.control_hz) + 2
        if (missing := depth - len(self._sent)) > 0:
            self._sent = np.pad(self._sent, [(0, missing), (0, 0), (0, 0)], mode="edge")
        self._just_started[slots] = True

    def restart(self, slots: Array) -> None:
        self._world.restart(slots)
        self._just_started[slots] = True

    def observe(self) -> Array:
        self._observed = self._world.observe()
        if self._rng is not None:
            self._observed = self._faulty(self._observed.copy(), self._rng)
        return self._observed

    def step(self, action: Array, active: Array) -> None:
        self._world.step(action if self._rng is None else self._arriving(action), active)
        self._just_started[:], self._previous = False, self._observed

    def _faulty(self, observed: Array, rng: np.random.Generator) -> Array:
        faults, running = self._faults, ~self._just_started
        if faults["sensor_noise"].any() or faults["sensor_dropout"].any():
            sensed = self._sensors()
            noise = rng.standard_normal(observed.shape) * faults["sensor_noise"][:, None]
            for frames in self._histories:  # an episode's first reading fills them all
                noise[:, frames] = noise[:, frames[-1:]]
            observed += noise * sensed / self._scale
            if self._readings % max(round(DROPOUT_S * self._contract.control_hz), 1) == 0:
                self._dropped_out = rng.random(len(observed)) < faults["sensor_dropout"]
            stale = (self._dropped_out & running)[:, None] & sensed
            observed = np.where(stale, self._reading, observed)
            self._reading, self._readings = observed, self._readings + 1
        for columns, ages in self._action_terms:  # a policy knows what it sent, not what arrived
            observed[running, columns] = np.hstack([self._chosen[age - 1, running] for age in ages])
        for frames in self._histories:
            older, newer = np.ix_(running, frames[:-1].ravel()), np.ix_(running, frames[1:].ravel())
            observed[older] = self._previous[newer]
        return observed

    def _arriving(self, action: Array) -> Array:
        contract, faults, slots = self._contract, self._faults, np.arange(len(action))
        limit = contract.action_limit or np.inf
        present = contract.actions(self._idle_targets())
        started = self._just_started
        self._stuck_actions[started] = self._sent[:, started] = present[started]
        self._sent[1:] = self._sent[:-1]
        self._chosen[:, started] = 0
        self._chosen[1:] = self._chosen[:-1]
        self._sent[0] = self._chosen[0] = np.clip(action, -limit, limit)

        fraction, whole = np.modf(faults["delay_s"] * contract.control_hz)
        newer, older = (self._sent[whole.astype(int) + back, slots] for back in (0, 1))
        arriving: Array = newer + fraction[:, None] * (older - newer)

        weak = slots, faults["weak_joint"].astype(int) % action.shape[1]
        arriving[weak] -= (1 - faults["weak_joint_strength"]) * (arriving[weak] - present[weak])
        jammed = np.flatnonzero(faults["stuck_joint"] >= 0)
        stuck = jammed, faults["stuck_joint"][jammed].astype(int) % action.shape[1]
        arriving[stuck] = self._stuck_actions[stuck]
        return arriving

    def _idle_targets(self) -> Array:
        """The targets at which the motors would add nothing."""
        joints = self._world.joints()
        control = np.array([actuator.control for actuator in self._contract.actuators])
        kinds = [control == "position", control == "velocity"]
        return np.select(kinds, [joints.position, joints.velocity], default=0.0)

    def _sensors(self) -> Array:
        if self._sensed is None:
            noisy = (self._world.observe() != self._world.observe()).any(axis=0)
            self._sensed = noisy if noisy.any() else ~noisy
        return self._sensed


def is_last_action(source: Source) -> bool:
    return source.steps_ago == 1 and _is_action(source)


def _is_action(source: Source) -> bool:
    forms = (ACTION, None), (JOINT_TARGET, "action")
    return source.columns is None and (source.channel, source.transform) in forms


def _action_ages(term: Term, actuators: int) -> list[int]:
    """How many steps ago the policy chose each of a term's frames, if they are its actions."""
    if term.source is None and term.name == "last_action" and term.size == actuators:
        return [frame.steps_ago + 1 for frame in term.frames]
    return [frame.steps_ago for frame in term.frames if _is_action(frame)]


def _frames(contract: PolicyContract, term: Term) -> Array:
    """The term's columns [frames, size] in the observation, oldest first."""
    columns = contract.columns(term.name)
    return np.arange(columns.start, columns.stop).reshape(-1, term.size)
