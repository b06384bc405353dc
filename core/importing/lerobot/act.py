"""Turn a LeRobot ACT checkpoint into one ONNX file, with a contract and a signature.

Only lerobot can load its checkpoints, and it needs other versions of Python and torch than Covey.
So `act_worker` exports the graph in the user's lerobot environment.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
from pydantic import BaseModel, ValidationError

from covey.core.data.columns import UNKNOWN_HARDWARE
from covey.core.episode import ACTION
from covey.core.errors import InputError, RefusedError, prefixed
from covey.core.importing.lerobot import reader
from covey.core.model.onnx_file import with_header
from covey.core.policy.contract import PolicyContract, Term
from covey.core.policy.signature import GraphInput, Signature
from covey.core.runtime import PolicyHeader, PolicyRuntime
from covey.core.system.files import check, read_limited, refuse_existing, write_atomically
from covey.core.system.temporary import temporary_folder
from covey.core.values import Array, Value, describe

M = TypeVar("M", bound=BaseModel)

TOLERANCE = 1e-3  # for actions of up to 100. Past that it grows with them, as float32's steps do

_WEIGHTS = "model.safetensors"
_PROCESSORS = "policy_preprocessor.json", "policy_postprocessor.json"
_EXPORTED_STEPS = {
    "rename_observations_processor",
    "to_batch_processor",
    "device_processor",
    "normalizer_processor",
    "unnormalizer_processor",
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}


class ExportedCheckpoint(Value):
    policy: Path
    policy_sha256: str
    contract: PolicyContract
    signature: Signature
    chunk: int
    max_error: float  # against lerobot's own actions
    warnings: tuple[str, ...]


class _Config(BaseModel):
    type: str
    n_action_steps: int = 1
    temporal_ensemble_coeff: float | None = None


class _Step(BaseModel):
    registry_name: str | None = None


class _Processor(BaseModel):
    steps: list[_Step]


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    python: Path,
    *,
    dataset: Path | None = None,
    control_hz: float | None = None,
) -> ExportedCheckpoint:
    """Export a LeRobot ACT checkpoint to the ONNX file `out`, and check it against lerobot.

    `python` is the interpreter of an environment that has lerobot and onnx. A checkpoint does not
    know its robot, so give the `dataset` that it was trained on, or else `control_hz`. Raises
    `InputError` for any other kind of policy, and `RefusedError` if the actions do not match.

        export_checkpoint(Path("last"), Path("act.onnx"), Path("env/bin/python"), control_hz=30)
    """
    refuse_existing(out)
    if (dataset is None) == (control_hz is None):
        raise InputError(
            "a checkpoint does not say at which rate it runs; give either --dataset, with the "
            "dataset that it was trained on, or --hz"
        )
    if (checkpoint / "pretrained_model").is_dir():
        checkpoint /= "pretrained_model"
    config = _read_config(checkpoint)
    info = reader.read_info(dataset) if dataset else check(reader.Info, {"fps": control_hz}, "--hz")
    with temporary_folder() as folder:
        _run_worker(python, checkpoint, folder)
        graph = onnx.load(folder / "graph.onnx")
        with np.load(folder / "trial.npz") as trial:
            seen = dict(trial)
    expected = seen.pop(ACTION)
    with prefixed(dataset or checkpoint):
        contract = _contract(info, seen, expected.shape[1])
    signature = check(Signature, _signature(config, seen), checkpoint)
    data = with_header(graph, PolicyHeader(format=2, contract=contract, signature=signature))
    runtime = PolicyRuntime(data)
    error = float(np.abs(_replayed(runtime, seen, len(expected)) - expected).max())
    if not error <= TOLERANCE * max(np.abs(expected).max() / 100, 1):
        raise RefusedError(
            f"{checkpoint}: the export's actions differ from lerobot's by {error:.2g}, so it was "
            "not written; check that the weights are finite"
        )
    write_atomically(out, data)
    warnings = []
    if contract.hardware == UNKNOWN_HARDWARE:
        warnings.append("the contract names no robot, so it will accept any robot's dataset")
    return ExportedCheckpoint(
        policy=out.absolute(),
        policy_sha256=runtime.sha256,
        contract=contract,
        signature=signature,
        chunk=runtime.chunk,
        max_error=error,
        warnings=warnings,
    )


def _read_config(checkpoint: Path) -> _Config:
    """Refuse what cannot be exported, before lerobot spends its seconds on starting."""
    if not (checkpoint / "config.json").is_file():
        raise InputError(
            f"{checkpoint}: not a LeRobot checkpoint, for it has no config.json; name a folder "
            "such as outputs/train/NAME/checkpoints/last"
        )
    config = _read(_Config, checkpoint / "config.json")
    if config.type != "act":
        raise InputError(
            f"{checkpoint}: its policy is of type {config.type}, and only act can be exported; "
            "export it to ONNX yourself, and use `covey policy import`"
        )
    if not (checkpoint / _WEIGHTS).is_file():
        raise InputError(f"{checkpoint}: it has no {_WEIGHTS}; copy the whole checkpoint")
    for path in (checkpoint / name for name in _PROCESSORS):
        if not path.is_file():
            raise InputError(
                f"{checkpoint}: it has no {path.name}; if it is from before lerobot 0.4, convert "
                "it with `python -m lerobot.processor.migrate_policy_normalization`"
            )
        for step in _read(_Processor, path).steps:
            if step.registry_name not in _EXPORTED_STEPS:
                raise InputError(
                    f"{path}: the step {step.registry_name or 'with a class of its own'} cannot "
                    "be exported, for only renaming and normalising can; export the policy to "
                    "ONNX yourself, and use `covey policy import`"
                )
    return config


def _read(kind: type[M], path: Path) -> M:
    try:
        return kind.model_validate(json.loads(read_limited(path, reader.MAX_INFO_BYTES)))
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error)}; copy the checkpoint again") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({error}); copy the checkpoint again") from None


def _run_worker(python: Path, checkpoint: Path, folder: Path) -> None:
    if not shutil.which(python):
        raise InputError(f"{python}: no such program; give the python of lerobot's environment")
    # Isolated, so that neither this folder's modules nor Covey's PYTHONPATH hide lerobot's.
    command = [python, "-I", Path(__file__).with_name("act_worker.py"), checkpoint, folder]
    worker = subprocess.run(
        [str(part) for part in command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | _OFFLINE,
        check=False,
    )
    if worker.returncode or not (folder / "graph.onnx").is_file():
        lines = worker.stderr.strip().splitlines() or [f"exit status {worker.returncode}"]
        thrown = [number for number, line in enumerate(lines) if line.startswith("  File ")]
        cause = [line for line in lines[thrown[-1] if thrown else -1 :] if line[:2] != "  "]
        raise InputError(
            f"{checkpoint}: {python} could not export it ({' '.join(cause)[:500]}); give the "
            "python of the environment that trained it, with onnx installed there"
        )


def _contract(info: reader.Info, seen: Mapping[str, Array], actuators: int) -> PolicyContract:
    vectors = {name: values.shape[1] for name, values in seen.items() if values.ndim == 2}
    if reader.STATE not in vectors:
        raise InputError(f"the policy reads no {reader.STATE}, which Covey's robots must give")
    for name, width in (reader.STATE, vectors[reader.STATE]), (ACTION, actuators):
        shape = info.features.get(name, reader.Feature()).shape
        if shape not in (None, [width]):
            raise InputError(
                f"its {name} has the shape {shape}, and the policy's has {width} values; give the "
                "dataset that the policy was trained on"
            )
    contract = reader.columns_of(info, vectors.pop(reader.STATE), actuators).contract
    terms = [Term(name=_term(name), offset=(0.0,) * width) for name, width in vectors.items()]
    cameras = [
        {"name": name, "height": values.shape[2], "width": values.shape[3]}
        for name, values in seen.items()
        if values.ndim == 4
    ]
    fields = dict(contract) | {"observation": (*contract.observation, *terms), "cameras": cameras}
    return check(PolicyContract, fields, "its contract")


def _signature(config: _Config, seen: Mapping[str, Array]) -> dict[str, object]:
    inputs = [
        GraphInput(
            name=name,
            shape=(1, *values.shape[1:]),
            reads=(name if values.ndim == 4 else _term(name),),
        )
        for name, values in seen.items()
    ]
    fields = {"inputs": inputs, "action": ACTION, "scaled": False, "batched": True}
    if config.temporal_ensemble_coeff is None:
        return fields | {"execute": config.n_action_steps}
    return fields | {"ensemble": config.temporal_ensemble_coeff}


def _term(name: str) -> str:
    return name.removeprefix("observation.")


def _replayed(runtime: PolicyRuntime, seen: Mapping[str, Array], steps: int) -> Array:
    """The export's actions, for the observations in the turn in which lerobot saw them."""
    actor, contract, actions = runtime.actor(), runtime.header.contract, []
    vectors = {_term(name): values for name, values in seen.items()}
    observations = np.hstack([vectors[term.name] for term in contract.observation])
    for step in range(steps):
        row = [step % len(observations)]
        pictures = {
            camera.name: seen[camera.name][row].transpose(0, 2, 3, 1) for camera in contract.cameras
        }
        actions.append(actor.act(observations[row], pictures)[0])
    return np.stack(actions)
