"""Run the policy that Covey installed. Needs Python 3.8, NumPy and onnxruntime, and not Covey."""

from __future__ import annotations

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
    def __init__(self, onnx: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
        header = json.loads(self._session.get_modelmeta().custom_metadata_map["covey"])
        self.contract, self.sha256 = header["contract"], hashlib.sha256(onnx).hexdigest()

    def __call__(self, observation: Any) -> Any:
        """The action for one observation, in the contract's order. The file does the scaling."""
        batch = np.asarray(observation, np.float32).reshape(1, -1)
        return self._session.run(["action"], {"observation": batch})[0][0]


def active(robot_directory: str | Path, running: Policy | None = None) -> Policy | None:
    """`running` itself if it is still the one, and None if none is installed.

    Call it between episodes: that is how updates and rollbacks arrive.
    """
    index = Path(robot_directory) / "policies" / "slots.json"
    try:
        slots = json.loads(index.read_bytes()) if index.exists() else None
        if slots is None:
            return None
        if slots["format"] != 1:
            raise SlotError(f"{index}: format {slots['format']} needs a newer policy_slot.py")
        digest, file = slots["active"]["policy_sha256"], f"{slots['active']['version']}.onnx"
        if running is not None and running.sha256 == digest:
            return running
        onnx = (index.parent / file).read_bytes()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SlotError(f"{index}: cannot be read ({error!r}); run as Covey's user") from None
    if hashlib.sha256(onnx).hexdigest() != digest:
        raise SlotError(f"{index.parent / file} is not the policy that was signed")
    return Policy(onnx)
