"""Run a policy's ONNX file. The control loop imports this, so it needs neither torch nor Flower."""

import os
from typing import Literal

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike

from covey.core.errors import InputError
from covey.core.policy.contract import PolicyContract
from covey.core.policy.manifest import Manifest
from covey.core.policy.spec import ModelSpec
from covey.core.system.files import parse
from covey.core.values import Array, Value, sha256

INPUT = "observation"
OUTPUT = "action"
METADATA_KEY = "covey"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class PolicyHeader(Value):
    format: Literal[1] = 1
    contract: PolicyContract
    architecture: ModelSpec


def session_options(threads: int = 1) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised, not printed
    return options


def open_session(onnx: bytes) -> onnxruntime.InferenceSession:
    """A policy is one file. Weights that it names elsewhere could be any file of this machine."""
    options = session_options()
    options.add_session_config_entry(_WEIGHTS_FOLDER, os.devnull)
    try:
        return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"the policy is not a valid ONNX file: {error}") from None


class PolicyRuntime:
    """Runs a policy's ONNX file on batches of observations, without torch.

    `header.contract` describes its inputs and outputs, and `sha256` is the file's hash. Raises
    `InputError` if `onnx` is not a valid ONNX file, or has no policy contract.

        actions = PolicyRuntime(Path("policy.onnx").read_bytes())(observations)
    """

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


class RealtimePolicy:
    """One observation at a time, with the certified range checked. For one thread.

    Every NumPy call costs a tenth of a small network, so the session reads and writes in the middle
    of one array, [least, observation and action, greatest]. One comparison then checks all of it.
    """

    def __init__(self, manifest: Manifest, onnx: bytes) -> None:
        self.manifest, self.outside = manifest, False
        inputs, outputs = manifest.contract.observation_size, len(manifest.contract.actuators)
        cells = np.zeros((3, inputs + outputs), np.float32)
        cells[0], cells[2] = np.finfo(np.float32).min, np.finfo(np.float32).max
        if certified := manifest.certified:
            cells[0, :inputs], cells[2, :inputs] = certified.low, certified.high
        self._observation, self._action = cells[1, :inputs], cells[1, inputs:]
        self._lesser, self._greater = cells[:2].reshape(-1), cells[1:].reshape(-1)
        self._within = np.ones(self._lesser.shape, bool)
        self._all_within = self._within.tobytes()
        self._above_least, self._below_most = slice(inputs, inputs + outputs), slice(-outputs, None)
        self._session = open_session(onnx)
        self._binding = binding = self._session.io_binding()
        binding.bind_input(INPUT, "cpu", 0, np.float32, (1, inputs), self._observation.ctypes.data)
        binding.bind_output(OUTPUT, "cpu", 0, np.float32, (1, outputs), self._action.ctypes.data)
        self._observation[:] = manifest.contract.observation_offset
        self._session.run_with_iobinding(binding)  # the first run is slow

    def __call__(self, observation: ArrayLike) -> Array | None:
        """None if the action is not finite."""
        if (values := np.asarray(observation)).shape != self._observation.shape:
            raise InputError(
                f"an observation has shape {self._observation.shape}, not {values.shape}"
            )
        self._observation[:] = values
        self._session.run_with_iobinding(self._binding)
        np.less_equal(self._lesser, self._greater, self._within)
        within = self._within.tobytes()
        self.outside = within != self._all_within
        if self.outside and (0 in within[self._above_least] or 0 in within[self._below_most]):
            return None
        return self._action.copy()

    def outside_terms(self) -> list[str]:
        contract, within = self.manifest.contract, self._within.reshape(2, -1)
        names = (term.name for term in contract.observation)
        return [name for name in names if not within[:, contract.columns(name)].all()]
