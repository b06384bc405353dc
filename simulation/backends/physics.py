"""What a back end does, and the default one: MuJoCo, over the machine's cores."""

import logging
import os
from collections.abc import Sequence
from typing import Protocol

import mujoco
import numpy as np
from mujoco.rollout import Rollout

from covey.core.values import Array

# MuJoCo's own handler would write MUJOCO_LOG.TXT into the user's folder.
mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def substeps(model: mujoco.MjModel, control_hz: float) -> int:
    return max(round(1 / (control_hz * float(model.opt.timestep))), 1)


class Physics(Protocol):
    """Steps models that differ in their parameters, but not in their structure.

    A state is MuJoCo's full physics state: time, positions, velocities.
    """

    def run(
        self, models: Sequence[mujoco.MjModel], state: Array, targets: Array, control_hz: float
    ) -> tuple[Array, Array]:
        """Play targets [n, steps, actuators] from states [n, state].

        Returns the state and the sensors after each control step. A rollout that diverges is NaN.
        """


class MujocoPhysics:
    def __init__(self, template: mujoco.MjModel) -> None:
        threads = min(core_count(), 16)
        self._pool = Rollout(nthread=threads)
        self._scratch = [mujoco.MjData(template) for _ in range(threads)]
        self._sensors = template.nsensordata
        self._timestep_s = template.opt.timestep

    def run(
        self, models: Sequence[mujoco.MjModel], state: Array, targets: Array, control_hz: float
    ) -> tuple[Array, Array]:
        hold = substeps(models[0], control_hz)
        controls = np.repeat(np.asarray(targets, dtype=np.float64), hold, axis=1)
        count, steps = controls.shape[:2]
        states = np.empty((count, steps, state.shape[1]))
        sensors = np.empty((count, steps, self._sensors))
        self._pool.rollout(
            list(models),
            self._scratch,
            np.ascontiguousarray(state, dtype=np.float64),
            controls,
            skip_checks=True,
            nstep=steps,
            state=states,
            sensordata=sensors,
        )
        # MuJoCo resets a model that diverges, which would look like a robot standing up again.
        elapsed_s = states[:, -1, 0] - state[:, 0]
        diverged = ~(np.abs(elapsed_s - steps * self._timestep_s) < self._timestep_s / 2)
        # It also takes a huge control for zero, which would look like a robot holding still.
        states[diverged | ~(np.abs(controls) <= mujoco.mjMAXVAL).all(axis=(1, 2))] = np.nan
        return states[:, hold - 1 :: hold], sensors[:, hold - 1 :: hold]
