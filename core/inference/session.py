"""Open an ONNX file with onnxruntime."""

import io
import os

import onnxruntime

from covey.core.errors import InputError
from covey.core.policy.formats import refuse_other_formats

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def session_options(threads: int = 1) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised, not printed
    return options


def open_session(onnx: bytes) -> onnxruntime.InferenceSession:
    """A policy is one file. Weights that it names elsewhere could be any file of this machine."""
    refuse_other_formats(io.BytesIO(onnx))
    options = session_options()
    options.add_session_config_entry(_WEIGHTS_FOLDER, os.devnull)
    try:
        return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"the policy is not a valid ONNX file: {error}") from None
