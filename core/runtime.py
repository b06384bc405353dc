"""Run a policy's ONNX file. The control loop imports this, so it needs neither torch nor Flower."""

from typing import Literal

import numpy as np
import onnxruntime

from covey.core.contract import PolicyContract
from covey.core.errors import InputError
from covey.core.files import parse
from covey.core.policy import ModelSpec
from covey.core.values import Array, Value, sha256

INPUT = "observation"
OUTPUT = "action"
METADATA_KEY = "covey"


class PolicyHeader(Value):
    format: Literal[1] = 1
    contract: PolicyContract
    architecture: ModelSpec


def open_session(onnx: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors are raised, not printed
    try:
        return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"the policy is not a valid ONNX file: {error}") from None


class PolicyRuntime:
    def __init__(self, onnx: bytes) -> None:
        self._session = open_session(onnx)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise InputError(
                "the ONNX file has no policy contract; convert it with `covey policy import`"
            )
        self.header = parse(PolicyHeader, metadata[METADATA_KEY], "the ONNX file's metadata")
        self.sha256 = sha256(onnx)

    def __call__(self, observation: Array) -> Array:
        """Actions [batch, outputs] for observations [batch, inputs]."""
        feed = {INPUT: np.asarray(observation, dtype=np.float32)}
        action: Array = self._session.run([OUTPUT], feed)[0]
        return action
