"""What a back end does, and the default one: MuJoCo, over the machine's cores."""

import logging
import os
from collections.abc import Sequence
from typing import Protocol

import mujoco
import numpy as np
from mujoco.rollout import Rollout

from covey.core.values import Array

FULL_STATE = mujoco.mjtState.mjSTATE_FULLPHYSICS
_WORTH_THREADS = 32  # physics steps in all; fewer take less time than waking a thread
_AMPLE_ITERATIONS = 20  # of Newton's method, and of its line search

# MuJoCo's own handler would write MUJOCO_LOG.TXT into the user's folder.
mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def substeps(model: mujoco.MjModel, control_hz: float) -> int:
    return max(round(1 / (control_hz * float(model.opt.timestep))), 1)


def needs_warm_start(model: mujoco.MjModel) -> bool:
    """Whether the solver may stop short, so that the motion depends on the guess it starts from."""
    option = model.opt
    if option.disableflags & mujoco.mjtDisableBit.mjDSBL_WARMSTART:
        return False
    hurried = min(option.iterations, option.ls_iterations) < _AMPLE_ITERATIONS
    return bool(
        hurried or option.solver != mujoco.mjtSolver.mjSOL_NEWTON or option.tolerance > 1e-8
    )


class Physics(Protocol):
    """Steps models that differ in their parameters, but not in their structure.

    A state is MuJoCo's full physics state: time, positions, velocities, and actuators' states.
    """

    def run(
        self,
        models: Sequence[mujoco.MjModel],
        state: Array,
        controls: Array,
        control_hz: float,
        warm_start: Array | None = None,
    ) -> tuple[Array, Array]:
        """Play MuJoCo's controls [n, steps, nu] from states [n, state].

        `warm_start` [n, nv] is the solver's first guess, and is overwritten with its next.
        Returns the state and the sensors after each control step. A rollout that diverges is NaN.
        """


class MujocoPhysics:
    def __init__(self, template: mujoco.MjModel) -> None:
        threads = min(core_count(), 16)
        self._pool, self._this_thread = Rollout(nthread=threads), Rollout(nthread=0)
        self._scratch = [mujoco.MjData(template) for _ in range(threads)]
        self._sensors = template.nsensordata
        self._timestep_s = template.opt.timestep

    def run(
        self,
        models: Sequence[mujoco.MjModel],
        state: Array,
        controls: Array,
        control_hz: float,
        warm_start: Array | None = None,
    ) -> tuple[Array, Array]:
        hold = substeps(models[0], control_hz)
        state = np.ascontiguousarray(state, dtype=np.float64)
        controls = np.repeat(np.asarray(controls, dtype=np.float64), hold, axis=1)
        count, steps = controls.shape[:2]
        states = np.empty((count, steps, state.shape[1]))
        sensors = np.empty((count, steps, self._sensors))
        if warm_start is None:
            is_brief = count == 1 or count * steps < _WORTH_THREADS
            (self._this_thread if is_brief else self._pool).rollout(
                list(models),
                self._scratch[:1] if is_brief else self._scratch,
                state,
                controls,
                skip_checks=True,
                nstep=steps,
                state=states,
                sensordata=sensors,
            )
        else:  # a rollout does not give its last guess back
            data = self._scratch[0]
            for slot, model in enumerate(models):
                mujoco.mj_resetData(model, data)
                mujoco.mj_setState(model, data, state[slot], FULL_STATE)
                data.qacc_warmstart = warm_start[slot]
                for step in range(steps):
                    data.ctrl = controls[slot, step]
                    mujoco.mj_step(model, data)
                    mujoco.mj_getState(model, data, states[slot, step], FULL_STATE)
                    sensors[slot, step] = data.sensordata
                warm_start[slot] = data.qacc_warmstart
        # MuJoCo resets a model that diverges, which would look like a robot standing up again.
        elapsed_s = states[:, -1, 0] - state[:, 0]
        diverged = ~(np.abs(elapsed_s - steps * self._timestep_s) < self._timestep_s / 2)
        # It also takes a huge control for zero, which would look like a robot holding still.
        states[diverged | ~(np.abs(controls) <= mujoco.mjMAXVAL).all(axis=(1, 2))] = np.nan
        return states[:, hold - 1 :: hold], sensors[:, hold - 1 :: hold]
