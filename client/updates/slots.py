"""The policies on a robot's disk. One rename of the index changes which of them runs.

A policy's file is whole before the index names it, and goes only after the index has let go of it.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Literal, get_args

from covey.client.spares import Spares
from covey.client.updates import probation, slot_state
from covey.client.updates.probation import Cause, Outcome
from covey.client.updates.slot_state import Index, Reversion
from covey.core.errors import InputError, RefusedError
from covey.core.policy.manifest import Manifest
from covey.core.runtime import PolicyRuntime
from covey.core.system import locks
from covey.core.system.files import append_line, make_folder, read_json, remove, write_atomically
from covey.core.values import sha256

_log = logging.getLogger(__name__)
_LOG_BYTES = 2**16  # of outcomes, beyond which the oldest go
_CAUSES: dict[Cause, str] = {
    "fault": "it did not run correctly",
    "crashes": "its episodes never ended",
    "falls": "it fell too often",
    "failures": "it failed too often",
    "contract": "its contract or its gains are not those that the robot runs",
}


class Slots:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / "slots.json"
        self._outcomes = folder / "outcomes.log"
        self._spares = Spares(folder.parent)

    @property
    def index(self) -> Index:
        return read_json(Index, self._index) if self._index.exists() else Index()

    @property
    def active(self) -> Manifest | None:
        return self.index.active

    @property
    def shadow(self) -> Manifest | None:
        return self.index.shadow

    @property
    def reverted(self) -> tuple[Reversion, ...]:
        return self.index.reverted

    def runtime(self) -> PolicyRuntime:
        if (manifest := self.active) is None:
            raise RefusedError("no policy is installed")
        return PolicyRuntime(self.onnx(manifest))

    def shadow_runtime(self) -> PolicyRuntime | None:
        return None if (manifest := self.shadow) is None else PolicyRuntime(self.onnx(manifest))

    def onnx(self, manifest: Manifest) -> bytes:
        file = self.file(manifest.version)
        with suppress(FileNotFoundError):
            if sha256(onnx := file.read_bytes()) == manifest.policy_sha256:
                return onnx
        raise RefusedError(f"{file} is not the policy that was signed")

    def store(self, manifest: Manifest, onnx: bytes) -> None:
        """It holds no slot until a change gives it one."""
        write_atomically(self.file(manifest.version), onnx, private=True)

    def change(self, rule: Callable[[Index], Index]) -> Index:
        """The service and the controller both make changes, so they take turns."""
        if rule(index := self.index) == index:
            return index
        with self.locked():
            after = slot_state.with_format(rule(before := self.index))
            if after.on_trial and after.previous and after.active != before.active:
                self._keep_outcomes_of(after.previous)
            self._spares.write(self._index, after.to_json())
            remove(*map(self.file, before.held.keys() - after.held.keys()))
        for reversion in after.reverted[len(before.reverted) :]:
            _log.warning("%s", _describe(reversion))
        return after

    def tend(self, *, idle: bool) -> None:
        """Judge the trial, and let a staged release take over if the robot is idle."""
        index = self.change(self.judged)
        if idle and index.staged and self.change(self.undamaged).staged:
            self.change(slot_state.switch)
        if index.active and not index.on_trial and self._outcomes_bytes > _LOG_BYTES:
            with self.locked():
                self._keep_outcomes_of(index.active)

    def repair(self) -> None:
        """Forget what is damaged, so that it is fetched again. Only the updater calls it."""
        try:
            held = self.change(self.undamaged).held
        except InputError as error:
            _log.warning("starting its slots afresh: %s", error)
            self._spares.remove(self._index)
            held = {}
        with self.locked():
            files = {*self._folder.glob("*.onnx"), *self._folder.glob(".partial-*")}
            remove(*files.difference(map(self.file, held)))

    def report(self, policy_sha256: str, word: Outcome | Literal["began"]) -> None:
        """An episode that began, and has no outcome when the next begins, is unfinished."""
        append_line(self._outcomes, f"{policy_sha256} {word}".encode())

    def forget_outcomes(self) -> None:
        remove(self._outcomes)

    def judged(self, index: Index, *, between_episodes: bool = False) -> Index:
        if not (index.on_trial and index.active and index.previous):
            return index
        tried = self._outcomes_of(index.active, close=between_episodes)
        if cause := probation.judge(tried, self._outcomes_of(index.previous)):
            return slot_state.give_up(index, index.active, cause)
        return index.but(on_trial=len(probation.finished(tried)) < probation.EPISODES)

    def undamaged(self, index: Index) -> Index:
        damaged = set(index.held)
        for version, manifest in index.held.items():
            with suppress(RefusedError):
                self.onnx(manifest)
                damaged.remove(version)
        return slot_state.without(index, damaged).but(directions=None) if damaged else index

    def notices(self) -> list[str]:
        """What whoever looks after the robot should know."""
        try:
            index = self.index
        except InputError:
            return [f"{self._index} is damaged; the service fetches its policy again"]
        running = index.active.version if index.active else 0
        texts = [_describe(revert) for revert in index.reverted if revert.version > running]
        if index.staged:
            texts.append(f"release {index.staged.version} waits until the robot is idle")
        if index.revoked and not running:
            texts.append("it has no policy that is not revoked")
        return texts

    def locked(self) -> AbstractContextManager[int]:
        """Keep other threads and processes from changing the slots. It cannot be nested."""
        make_folder(self._folder)
        return locks.locked(self._folder)

    @property
    def _outcomes_bytes(self) -> int:
        return self._outcomes.stat().st_size if self._outcomes.exists() else 0

    def _outcomes_of(self, manifest: Manifest, *, close: bool = False) -> list[Outcome]:
        known: dict[str, Outcome] = {outcome: outcome for outcome in get_args(Outcome)}
        outcomes: list[Outcome] = []
        began = False
        text = self._outcomes.read_text("latin-1") if self._outcomes_bytes else ""
        for digest, _, word in (line.strip().partition(" ") for line in text.splitlines()):
            if digest == manifest.policy_sha256 and (word in known or word == "began"):
                if began or word in known:
                    outcomes.append(known.get(word, "unfinished"))
                began = word == "began"
        return [*outcomes, "unfinished"] if close and began else outcomes

    def _keep_outcomes_of(self, manifest: Manifest) -> None:
        kept = probation.finished(self._outcomes_of(manifest))[-probation.HISTORY :]
        lines = "".join(f"{manifest.policy_sha256} {outcome}\n" for outcome in kept)
        write_atomically(self._outcomes, lines.encode(), private=True)

    def file(self, version: int) -> Path:
        return self._folder / f"{version}.onnx"


def _describe(reversion: Reversion) -> str:
    return f"it gave up release {reversion.version}, because {_CAUSES[reversion.cause]}"
