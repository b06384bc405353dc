"""Recognise what people give in place of an ONNX file, and say how to export it.

TorchScript and pickles can run code when they are loaded, so only their bytes are looked at.
"""

import io
import re
from pathlib import Path
from typing import BinaryIO

from covey.core.errors import InputError

_HOW = 'see "Exporting from torch" in docs/policies.md'
_NOT_LOADED = "which can run code, so Covey does not load it"
_ZIP_MEMBERS = {
    b"policy.pth": f"a Stable-Baselines3 model, {_NOT_LOADED}; load it yourself and export its "
    f"policy to ONNX with torch.onnx.export: {_HOW}",
    b"/constants.pkl": f"TorchScript, {_NOT_LOADED}; load it yourself with torch.jit.load and "
    f"export it to ONNX with torch.onnx.export, with any state as inputs and outputs: {_HOW}",
    b"/data.pkl": f"a torch checkpoint, a pickle {_NOT_LOADED}; load it into your network and "
    f"export that to ONNX with torch.onnx.export: {_HOW}",
}
_ZIP_DIRECTORY_BYTES = 2**20  # a zip file ends with its members' names
_LEROBOT_FOLDERS = ".", "pretrained_model", "checkpoints/last/pretrained_model"


def refuse_other_formats(file: BinaryIO) -> None:
    """Raise `InputError`, saying how to export, for a policy in a known format that is not ONNX."""
    start = file.read(256)
    if start.startswith(b"PK\x03\x04"):
        file.seek(max(file.seek(0, io.SEEK_END) - _ZIP_DIRECTORY_BYTES, 0))
        directory = file.read()
        for member, kind in _ZIP_MEMBERS.items():
            if member in directory:
                raise InputError(f"it is {kind}")
        raise InputError("it is a zip file; export the policy to ONNX, and give that file itself")
    if start[4:10] == b'\0\0\0\0{"':  # the length of a JSON header, and its start
        raise InputError(
            "it is a safetensors file, with weights and no graph; load them into your network and "
            f"export that to ONNX with torch.onnx.export: {_HOW}, or docs/lerobot.md for LeRobot"
        )
    if re.match(rb"\x80[\x02-\x05]|c[\w.]+\n\w+\n|\([dl]p\d|\}q", start):
        raise InputError(
            f"it is a pickle, {_NOT_LOADED}; load it yourself and export the network to ONNX, "
            f"as with torch.onnx.export: {_HOW}"
        )
    if start.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer; fetch the file with `git lfs pull`")


def refuse_other_paths(path: Path) -> None:
    """As `refuse_other_formats`, for a file of any size or a folder."""
    if path.is_file():
        with path.open("rb") as file:
            refuse_other_formats(file)
    elif path.is_dir():
        for name in _LEROBOT_FOLDERS:
            if all((path / name / part).is_file() for part in ("config.json", "model.safetensors")):
                raise InputError(
                    "it is a LeRobot checkpoint; export it to ONNX as docs/lerobot.md shows"
                )
        raise InputError("it is a folder; give the policy's ONNX file")
