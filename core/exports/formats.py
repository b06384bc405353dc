"""Read an ONNX file, and recognise what people give in its place. No other format is ever loaded.

TorchScript and pickles can run code when they are loaded, so only their bytes are looked at.
"""

import re
from pathlib import Path

import onnx
from onnx import external_data_helper

from covey.core.errors import InputError
from covey.core.model.onnx_file import require_one_file

MAX_BYTES = 2**28
_FROM_TORCH = 'see "Exporting from torch" in docs/policies.md'
_LEROBOT = "a LeRobot checkpoint; export it to ONNX as docs/lerobot.md shows"
_ZIP_MEMBERS = {
    b"policy.pth": "a Stable-Baselines3 model, which can run code, so Covey does not load it; load "
    f"it yourself and export its policy with torch.onnx.export: {_FROM_TORCH}",
    b"/constants.pkl": "TorchScript, which can run code, so Covey does not load it; load it "
    f"yourself with torch.jit.load and export it with torch.onnx.export: {_FROM_TORCH}",
    b"/data.pkl": "a torch checkpoint, which can run code, so Covey does not load it; load it into "
    f"your network and export that with torch.onnx.export: {_FROM_TORCH}",
}


def refuse_other_formats(data: bytes) -> None:
    """Raise `InputError`, saying how to export, for a policy in a known format that is not ONNX."""
    if data.startswith(b"PK\x03\x04"):
        directory = data[-(2**20) :]  # a zip file ends with its members' names
        kinds = [kind for member, kind in _ZIP_MEMBERS.items() if member in directory]
        raise InputError(f"it is {kinds[0] if kinds else 'a zip file; give the ONNX file itself'}")
    if data[8:10] == b'{"' and int.from_bytes(data[:8], "little") < len(data):
        raise InputError(
            "it is a safetensors file, which has weights and no graph; load them into your network "
            f"and export that with torch.onnx.export: {_FROM_TORCH}, or docs/lerobot.md for LeRobot"
        )
    if re.match(rb"\x80[\x02-\x05]|c[\w.]+\n\w+\n|\([dl]p\d", data):
        raise InputError(
            "it is a pickle, which can run code, so Covey does not load it; load it yourself and "
            f"export the network to ONNX, as with torch.onnx.export: {_FROM_TORCH}"
        )
    if data.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer; fetch the file with `git lfs pull`")


def refuse_folder(path: Path) -> None:
    """Raise `InputError` if a policy's path is a folder, saying what to give in its place."""
    if not path.is_dir():
        return
    for folder in path, path / "pretrained_model", path / "checkpoints/last/pretrained_model":
        if (folder / "config.json").is_file() and (folder / "model.safetensors").is_file():
            raise InputError(f"it is {_LEROBOT}")
    raise InputError("it is a folder; give the policy's ONNX file")


def parse_model(data: bytes) -> onnx.ModelProto:
    """The model in a file that holds all its weights."""
    model = _parse(data)
    require_one_file(model.graph)
    return model


def load_joined(path: Path) -> onnx.ModelProto:
    """The model in a file, with the weights that it keeps in other files beside it."""
    refuse_folder(path)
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
        if weights.stat().st_size > MAX_BYTES or size > MAX_BYTES:
            raise InputError(f"larger than {MAX_BYTES:,} bytes, with its weights")
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        except Exception as error:  # onnx's errors share no base class
            raise InputError(f"cannot read its weights ({error}); export it again") from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        size += len(tensor.raw_data)
    return model


def _parse(data: bytes) -> onnx.ModelProto:
    refuse_other_formats(data)
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:  # protobuf's and onnx's errors share no base class
        raise InputError(f"not a valid ONNX file ({error}); export it again") from None
    if not model.graph.output:
        raise InputError("not a valid ONNX file (it has no graph); export it again")
    return model
