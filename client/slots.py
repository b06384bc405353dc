"""The installed policy, and the one before it. One rename switches between them."""

from pathlib import Path
from typing import Literal

from covey.core.bundle import Manifest
from covey.core.errors import RefusedError
from covey.core.files import read_json, remove, write_atomically
from covey.core.runtime import PolicyRuntime
from covey.core.values import Value, sha256


class _Index(Value):
    format: Literal[1] = 1
    active: Manifest
    previous: Manifest | None


class Slots:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / "slots.json"

    @property
    def active(self) -> Manifest | None:
        return read_json(_Index, self._index).active if self._index.exists() else None

    def install(self, manifest: Manifest, onnx: bytes) -> None:
        index = _Index(active=manifest, previous=self.active)
        write_atomically(self._file(manifest), onnx, private=True)
        write_atomically(self._index, index.to_json())
        kept = {self._file(each) for each in (index.active, index.previous) if each}
        remove(*(set(self._folder.glob("*.onnx")) - kept))

    def runtime(self) -> PolicyRuntime:
        if (manifest := self.active) is None:
            raise RefusedError("no policy is installed")
        onnx = self._file(manifest).read_bytes()
        if sha256(onnx) != manifest.policy_sha256:
            raise RefusedError(f"{self._file(manifest)} is not the policy that was signed")
        return PolicyRuntime(onnx)

    def _file(self, manifest: Manifest) -> Path:
        return self._folder / f"{manifest.version}.onnx"
