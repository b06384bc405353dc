"""The policies that a session's sums run. Its rules:

- A file comes from the robot's own slots if one of them holds it, and else from the server.
- It takes only a file whose hash was offered, once, and within the limits on size.
- It takes no graph that draws random numbers. onnxruntime keeps their stream from one episode to
  the next, so one episode could change what all the later ones contribute.
- A file that it was sent stays in memory, ends with the session, and never drives the robot.
"""

from contextlib import suppress

from covey.client.directory import RobotDirectory
from covey.client.updates.slots import Slots
from covey.core.errors import InputError, RefusedError
from covey.core.policy.spec import FactorySpec, GraphSpec, ModelSpec
from covey.core.runtime import PolicyRuntime
from covey.core.system import plugins
from covey.core.values import sha256
from covey.privacy.dp.messages import (
    MAX_FILE_BYTES,
    MAX_OFFERED_BYTES,
    DeclineReason,
    MissingFiles,
    OfferedPolicyFile,
    PolicyOffer,
)


class PolicyUnavailableError(RefusedError):
    """The robot cannot run a job's policy. `reason` is all that the server may be told."""

    def __init__(self, reason: DeclineReason, detail: object) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason


class OfferedPolicies:
    def __init__(self, directory: RobotDirectory) -> None:
        self._slots = Slots(directory.policies)
        self._signed_only = directory.settings.floor.signed_policies_only
        self._model: ModelSpec | None = None
        self._files: dict[str, bytes | None] = {}  # None while it is missing
        self._graph: GraphSpec | None = None  # with its file

    def take_offer(self, offer: PolicyOffer) -> MissingFiles:
        files = {digest: self._files.get(digest) or self._held(digest) for digest in offer.files}
        if self._signed_only and not all(files.values()):
            raise PolicyUnavailableError("it takes only signed policies", "see [floor]")
        for file in filter(None, files.values()):
            _require_usable(file)
        self._model, self._files, self._graph = offer.model, files, None
        return self._missing()

    def take_file(self, message: OfferedPolicyFile) -> MissingFiles:
        size, held = message.data.nbytes, sum(len(file) for file in self._files.values() if file)
        if size > MAX_FILE_BYTES or held + size > MAX_OFFERED_BYTES:
            raise RefusedError(f"a policy of {size:,} bytes is more than a robot takes")
        data = message.data.tobytes()
        if (digest := sha256(data)) not in self._files or self._files[digest]:
            raise RefusedError("this is not a policy that was offered, and that the robot lacks")
        _require_usable(data)
        self._files[digest] = data
        return self._missing()

    def file(self, digest: str) -> bytes:
        if not (file := self._files.get(digest)):
            raise RefusedError(f"the robot was not given the policy {digest[:12]}")
        return file

    def built(self, spec: ModelSpec) -> ModelSpec:
        """The spec with its file, once it is known that this robot can build the model."""
        from covey.core.model.trainable import model_for  # it loads torch

        if isinstance(spec, FactorySpec) and spec.factory.name not in plugins.installed("policies"):
            raise PolicyUnavailableError("the policy's package is not installed", spec.factory.name)
        if isinstance(spec, GraphSpec):
            if not self._graph or self._graph.to_json() != spec.to_json():
                self._graph = spec.with_file(self.file(spec.policy_sha256))
            spec = self._graph
        try:
            model_for(spec)
        except InputError as error:
            raise PolicyUnavailableError("it cannot build the policy", error) from None
        return spec

    def _missing(self) -> MissingFiles:
        if missing := [digest for digest, file in self._files.items() if not file]:
            return MissingFiles(files=missing)
        if self._model:
            self.built(self._model)
        return MissingFiles()

    def _held(self, digest: str) -> bytes | None:
        with suppress(InputError, RefusedError):  # a damaged slot is as good as none
            for manifest in self._slots.index.held.values():
                if manifest.policy_sha256 == digest:
                    return self._slots.onnx(manifest)
        return None


def _require_usable(file: bytes) -> None:
    from covey.core.release_file.operators import random_operators  # it loads onnx

    try:
        runtime = PolicyRuntime(file)
        runtime.actor()
    except InputError as error:
        raise PolicyUnavailableError("it cannot build the policy", error) from None
    if names := random_operators(file, runtime.signature):
        raise PolicyUnavailableError("it cannot build the policy", f"it has {', '.join(names)}")
