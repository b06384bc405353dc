"""Run the policy that Covey installed. Needs Python 3.8, NumPy and onnxruntime, and not Covey."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import

import numpy as np
import onnxruntime


class SlotError(Exception):
    """The slot cannot be trusted. Keep running the policy that you have."""


class Policy:
    def __init__(self, onnx: bytes, certified: Any = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
        header = json.loads(self._session.get_modelmeta().custom_metadata_map["covey"])
        self.contract, self.sha256 = header["contract"], hashlib.sha256(onnx).hexdigest()
        self.certified = certified

    def is_outside(self, observation: Any) -> bool:
        """Whether it leaves the certified range, so that a person should take over."""
        seen = np.asarray(observation, np.float32)
        if self.certified is None:
            return not np.isfinite(seen).all()
        low, high = (np.asarray(self.certified[bound], np.float32) for bound in ("low", "high"))
        return not ((low <= seen) & (seen <= high)).all()

    def __call__(self, observation: Any) -> Any:
        """The action for one observation, in the contract's order. The file does the scaling."""
        batch = np.asarray(observation, np.float32).reshape(1, -1)
        return self._session.run(["action"], {"observation": batch})[0][0]


def active(robot_directory: str | Path, running: Policy | None = None) -> Policy | None:
    """`running` itself if it is still the one. None if none is installed, or it was revoked.

    Call it between episodes: that is how updates and rollbacks arrive.
    """
    index = Path(robot_directory) / "policies" / "slots.json"
    try:
        slots = json.loads(index.read_bytes()) if index.exists() else None
        if slots is not None and slots["format"] != 1:
            raise SlotError(f"{index}: format {slots['format']} needs a newer policy_slot.py")
        if slots is None or (manifest := slots["active"]) is None:
            return None
        digest, file = manifest["policy_sha256"], f"{manifest['version']}.onnx"
        if running and (running.sha256, running.certified) == (digest, manifest["certified"]):
            return running
        onnx = (index.parent / file).read_bytes()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SlotError(f"{index}: cannot be read ({error!r}); run as Covey's user") from None
    if hashlib.sha256(onnx).hexdigest() != digest:
        raise SlotError(f"{index.parent / file} is not the policy that was signed")
    return Policy(onnx, manifest["certified"])


def report(robot_directory: str | Path, policy: Policy, word: str) -> None:
    """Say `began`, and then `succeeded`, `failed`, `fell` or `faulted`.

    Covey's service judges a new policy's trial on these. A full disk must not stop the robot.
    """
    log = Path(robot_directory) / "policies" / "outcomes.log"
    with contextlib.suppress(OSError), log.open("a") as file:
        file.write(f"{policy.sha256} {word}\n")
        file.flush()
        os.fsync(file.fileno())
