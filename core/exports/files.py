"""Read an export's ONNX file, and the weights that it may keep beside it."""

import io
from pathlib import Path

import onnx
from onnx import external_data_helper

from covey.core.errors import InputError
from covey.core.model.onnx_file import require_one_file
from covey.core.policy.formats import refuse_other_formats, refuse_other_paths

MAX_BYTES = 2**28


def parse_model(data: bytes) -> onnx.ModelProto:
    """The model in a file that holds all its weights."""
    model = _parse(data)
    require_one_file(model.graph)
    return model


def load_joined(path: Path) -> onnx.ModelProto:
    """The model in a file, with the weights that it keeps in other files beside it."""
    refuse_other_paths(path)
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"larger than {MAX_BYTES:,} bytes")
    model = _parse(path.read_bytes())
    tensors = external_data_helper._get_all_tensors(model)
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        weights = path.parent / location
        if weights.resolve().parent != path.parent.resolve() or not weights.is_file():
            raise InputError(f"its weights are in {location!r}; put that file beside it")
        if weights.stat().st_size > MAX_BYTES:
            raise InputError(f"its weights are larger than {MAX_BYTES:,} bytes")
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        except Exception as error:  # onnx's errors share no base class
            raise InputError(f"cannot read its weights ({error}); export it again") from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        size += len(tensor.raw_data)
        if size > MAX_BYTES:
            raise InputError(f"larger than {MAX_BYTES:,} bytes, with its weights")
    return model


def _parse(data: bytes) -> onnx.ModelProto:
    refuse_other_formats(io.BytesIO(data))
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise InputError(f"not a valid ONNX file ({error}); export it again") from None
    if not model.graph.output:
        raise InputError("not a valid ONNX file (it has no graph); export it again")
    return model
