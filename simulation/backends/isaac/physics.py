"""Step MuJoCo's models in Isaac Lab.

A worker holds one scene, so each layout gets a worker. They are kept between runs, since one takes
seconds to start, and the one that has waited longest is rebuilt when there are too many.
"""

import math
import os
import socket
import subprocess
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.core.system import processes
from covey.core.system.temporary import temporary_folder
from covey.core.values import Array
from covey.simulation.backends.isaac import install, layout
from covey.simulation.backends.isaac.worker import wire
from covey.simulation.backends.physics import substeps

MAX_WORKERS = 4  # each takes about 0.8 GB
MAX_SLOTS = 1024
_SLOTS_AT_A_TIME = 8
_DIVERGED = 1e10  # MuJoCo's own limit

_workers: list["Worker"] = []  # the last one used comes last
_lock = threading.Lock()


class Worker:
    def __init__(self, python: Path, device: str) -> None:
        self.runtime, self.structure, self.slots = (python, device), b"", 0
        cleanup = ExitStack()
        scratch = cleanup.enter_context(temporary_folder())
        self._log = scratch / "log"
        ours, theirs = socket.socketpair()
        with ours, theirs, self._log.open("wb") as log:
            self._stream = ours.makefile("rwb")
            self.process = subprocess.Popen(
                [python, "-u", "-m", "worker", str(theirs.fileno()), device, str(scratch)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=scratch,
                env=_environment(python, str(scratch)),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _end, self.process, cleanup)
        self.versions, _ = self.request({"do": "greet"})

    def request(
        self, request: Mapping[str, Any], arrays: wire.Arrays | None = None
    ) -> tuple[dict[str, Any], wire.Arrays]:
        try:
            wire.send(self._stream, request, arrays)
            fields, reply = wire.receive(self._stream)
        except (EOFError, OSError, ValueError):
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            fields = {"error": f"its process ended after: {last[-300:] or 'no output'}"}
        except BaseException:  # its answer would be taken for that of the next request
            self.close()
            raise
        if "error" in fields:
            self.close()
            python, device = self.runtime
            raise InputError(
                f"{python}: Isaac Lab failed on {device} ({fields['error']}); "
                f"it needs isaaclab {install.VERSION} with Newton, as `covey sim setup isaaclab` "
                "installs it, and a device that it can use"
            )
        return fields, reply


class IsaacPhysics:
    """MuJoCo works out the sensors, from the states that Isaac Lab gives."""

    def __init__(self, template: mujoco.MjModel, python: Path | None, device: str) -> None:
        self._layouts = {layout.structure(template): layout.layout(template)}
        self._runtime, self._scratch = (install.python(python), device), mujoco.MjData(template)

    def run(
        self,
        models: Sequence[mujoco.MjModel],
        state: Array,
        controls: Array,
        control_hz: float,
        warm_start: Array | None = None,
    ) -> tuple[Array, Array]:
        """The worker's solver makes its own first guess, so `warm_start` is left as it is."""
        count, steps = controls.shape[:2]
        before, after = np.full((2, count, steps, state.shape[1]), np.nan)
        finite = np.isfinite(state).all(axis=1) & np.isfinite(controls).all(axis=(1, 2))
        digests = {key: layout.structure(model) for key, model in _distinct(models).items()}
        groups: dict[bytes, list[int]] = {}
        for slot in np.flatnonzero(finite).tolist():
            groups.setdefault(digests[id(models[slot])], []).append(slot)
        for structure, group in groups.items():
            for start in range(0, len(group), MAX_SLOTS):
                slots = group[start : start + MAX_SLOTS]
                alike = [models[slot] for slot in slots]
                before[slots], after[slots] = self._run_alike(
                    structure, alike, state[slots], controls[slots], control_hz
                )
        after[..., 0] = state[:, :1] + np.arange(1, steps + 1) / control_hz
        diverged = ~(np.abs(after) < _DIVERGED).all(axis=(1, 2))
        after[diverged] = np.nan

        sensors, data = np.zeros((count, steps, len(self._scratch.sensordata))), self._scratch
        for slot in np.flatnonzero(~diverged).tolist() if sensors.size else ():
            for step in range(steps):  # MuJoCo reads its sensors as a step begins
                data.qpos[:], data.qvel[:] = np.split(before[slot, step, 1:], [len(data.qpos)])
                data.ctrl[:] = controls[slot, step]
                mujoco.mj_forward(models[slot], data)
                sensors[slot, step] = data.sensordata
        return after, sensors

    def _run_alike(
        self,
        structure: bytes,
        models: Sequence[mujoco.MjModel],
        state: Array,
        controls: Array,
        control_hz: float,
    ) -> tuple[Array, Array]:
        if structure not in self._layouts:
            self._layouts[structure] = layout.layout(models[0])
        distinct = _distinct(models)
        per_model = [layout.parameters(model) for model in distinct.values()]
        arrays = {name: np.stack([row[name] for row in per_model]) for name in per_model[0]}
        number = {key: index for index, key in enumerate(distinct)}
        with _lock:
            worker = _worker_for(self._runtime, structure)
            slots = math.ceil(len(models) / _SLOTS_AT_A_TIME) * _SLOTS_AT_A_TIME
            if worker.structure != structure or not slots <= worker.slots <= 2 * slots + 64:
                worker.request({"do": "build", "layout": self._layouts[structure], "slots": slots})
                worker.structure, worker.slots = structure, slots
            rows = np.arange(worker.slots) % len(models)  # spare slots repeat the others
            arrays["model"] = np.array([number[id(model)] for model in models])[rows]
            arrays |= {"state": state[rows], "targets": controls[rows]}
            request = {"do": "run", "hold": substeps(models[0], control_hz)}
            _, reply = worker.request(request, arrays)
        if reply["crowded"]:
            most = self._layouts[structure]["solver"]["nconmax"]
            raise InputError(
                f"the Isaac Lab back end cannot carry more than {most} contacts in this model; "
                "let fewer geoms collide, or use the MuJoCo back end"
            )
        return reply["before"][: len(models)], reply["after"][: len(models)]


def version(python: Path | None, device: str) -> str:
    runtime = install.python(python), device
    with _lock:
        known = _running(runtime)
        versions = (known[0] if known else _worker_for(runtime, b"")).versions
    return (
        f"Isaac Lab {versions['isaaclab']} (Newton {versions['newton']}, "
        f"MuJoCo-Warp {versions['mujoco-warp']}, Warp {versions['warp-lang']}) on {device}"
    )


def _distinct(models: Sequence[mujoco.MjModel]) -> dict[int, mujoco.MjModel]:
    return {id(model): model for model in models}


def _running(runtime: tuple[Path, str]) -> list[Worker]:
    _workers[:] = [worker for worker in _workers if worker.process.poll() is None]
    return [worker for worker in _workers if worker.runtime == runtime]


def _worker_for(runtime: tuple[Path, str], structure: bytes) -> Worker:
    ours = _running(runtime)
    ready = [worker for key in (structure, b"") for worker in ours if worker.structure == key]
    if ready or len(ours) >= MAX_WORKERS:
        _workers.remove(worker := (ready or ours)[0])
    else:
        worker = Worker(*runtime)
    _workers.append(worker)
    return worker


def _environment(python: Path, scratch: str) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    if kernels := install.kernel_cache(python):
        variables.setdefault("WARP_CACHE_PATH", str(kernels))
    return variables | {
        "PYTHONPATH": str(Path(__file__).parent),
        "ISAACSIM_ASSET_ROOT": scratch,  # or it is on NVIDIA's servers
        "NEWTON_ASSET_DIR": scratch,
        "TMPDIR": scratch,
        "OMP_NUM_THREADS": "1",
        "PXR_WORK_THREAD_LIMIT": "1",
    }


def _end(process: subprocess.Popen[bytes], cleanup: ExitStack) -> None:
    processes.end(process)
    with suppress(OSError):
        cleanup.close()
