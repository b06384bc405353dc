"""The installed policy, and the one before it. One rename switches between them."""

from pathlib import Path
from typing import Literal

from covey.client.trial import Cause
from covey.core.bundle import Manifest
from covey.core.errors import RefusedError
from covey.core.files import read_json, remove, write_atomically
from covey.core.runtime import PolicyRuntime
from covey.core.values import Value, sha256


class Reversion(Value):
    """A release that the robot gave up by itself. It is not installed again."""

    version: int
    policy_sha256: str
    cause: Cause


class _Index(Value):
    format: Literal[1] = 1
    active: Manifest
    previous: Manifest | None
    shadow: Manifest | None = None
    reverted: tuple[Reversion, ...] = ()


class Slots:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / "slots.json"

    @property
    def active(self) -> Manifest | None:
        return read_json(_Index, self._index).active if self._index.exists() else None

    @property
    def shadow(self) -> Manifest | None:
        return read_json(_Index, self._index).shadow if self._index.exists() else None

    @property
    def reverted(self) -> tuple[Reversion, ...]:
        return read_json(_Index, self._index).reverted if self._index.exists() else ()

    def hold_shadow(self, manifest: Manifest | None, onnx: bytes = b"") -> None:
        if manifest:
            write_atomically(self._file(manifest), onnx, private=True)
        index = read_json(_Index, self._index).model_copy(update={"shadow": manifest})
        write_atomically(self._index, index.to_json())

    def shadow_runtime(self) -> PolicyRuntime | None:
        return (manifest := self.shadow) and PolicyRuntime(self._file(manifest).read_bytes())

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
