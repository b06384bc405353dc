"""Find the files of a robot's directory that are empty, cut short or missing, and repair them.

One rule serves every file in `_FILES`. A whole file gets a spare, if it is one that has spares. A
damaged one is replaced by its spare, or else by the safe content that the table gives. Where there
is none, whatever reads the file names the remedy. The damage is noted for the next check-in.

robot.toml has a spare too. People edit it, so only opening the directory puts that back.
Logs, packages, outbox items and the record of what was sent are not here. Their readers pass over a
damaged one, and every erasure takes a log whose time cannot be read.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from covey.client import continuity
from covey.client.consent import ledger_monitor
from covey.client.directory import KEYS, Pass, RobotDirectory, RobotKeys, RobotState
from covey.client.spares import content
from covey.client.storage import erased_counts, origins, restrictions, timekeeping
from covey.client.storage.episodes import EpisodeStore
from covey.client.updates.slot_state import Index
from covey.client.updates.slots import Slots
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import PUT_BACK, Enrolment, Period, RestrictedPeriod
from covey.core.system.files import remove
from covey.core.transparency.signed_tree_head import Checkpoint
from covey.core.values import Value

_log = logging.getLogger(__name__)


class DirectoryRepairer:
    """Repairs one robot's directory. A call costs little while no file has changed."""

    def __init__(self, directory: RobotDirectory) -> None:
        self._directory = directory
        self._examined: dict[Path, object] = {}  # each file as it was when it was last dealt with

    def repair(self) -> None:
        """Safe in any process at any time. What a full disk prevents is tried again next time."""
        root = self._directory.path
        settings = root / "robot.toml"
        stamp = _stamp(settings), _stamp(self._directory.spares.of(settings))
        if self._examined.get(settings) != stamp:
            with suppress(OSError, InputError):
                self._examined[settings] = stamp
                self._directory.spare_settings()
        for name, file in _FILES.items():
            for path in sorted(root.glob(name)) if "*" in name else [root / name]:
                stamp = _stamp(path), _stamp(self._directory.spares.of(path))
                if self._examined.get(path) != stamp:
                    with suppress(OSError), self._lock_for(path):
                        self._repair(path, file)
                        self._examined[path] = stamp
        with suppress(OSError, InputError):
            self._repair_policies()

    def notices(self) -> Iterator[str]:
        """What was damaged, of which the server has not heard yet."""
        for name in self._directory.spares.noted():
            if name == PUT_BACK:
                yield "it was put back from a copy"
            else:
                yield f"{name} was damaged or missing"

    def _lock_for(self, path: Path) -> AbstractContextManager[int]:
        """The lock under which the file is written."""
        if path.parent == self._directory.policies and path.parent.exists():
            return Slots(path.parent).locked()
        return self._directory.locked()

    def _repair_policies(self) -> None:
        """A policy that is not the one that was signed loses its slot, and is fetched again."""
        slots = Slots(self._directory.policies)
        stamps = {version: _stamp(slots.file(version)) for version in slots.index.held}
        if stamps != self._examined.get(self._directory.policies):
            if slots.undamaged(index := slots.index) != index:
                _log.warning("a policy is damaged or missing, and will be fetched again")
                self._directory.spares.note("policy")
                slots.change(slots.undamaged)
            self._examined[self._directory.policies] = stamps

    def _repair(self, path: Path, file: "_File") -> None:
        spares, data = self._directory.spares, content(path)
        spare = content(spares.of(path)) if file.has_spare else None
        if data is not None and file.is_whole(self._directory, data):
            if file.has_spare:
                spares.refresh(path, data)
            return
        if data is None and spare is None and not file.expected(self._directory):
            return
        _log.warning("%s is damaged or missing", path)
        spares.note(path.name if path.parent != self._directory.trusted else path.parent.name)
        if spare is not None and file.is_whole(self._directory, spare):
            spares.put_back(path)
            spares.refresh(path, spare)
        elif file.replace:
            remove(spares.of(path))
            file.replace(self._directory, path)


@dataclass(frozen=True)
class _File:
    is_whole: Callable[[RobotDirectory, bytes], bool]
    has_spare: bool = False
    replace: Callable[[RobotDirectory, Path], None] | None = None  # where there is no whole spare
    expected: Callable[[RobotDirectory], bool] = lambda directory: False  # to exist


def _json(kind: type[Value] | None = None) -> Callable[[RobotDirectory, bytes], bool]:
    def is_whole(directory: RobotDirectory, data: bytes) -> bool:
        try:
            fields = json.loads(data)
            if kind and fields["format"] == 1:  # another is a newer Covey's, and is left alone
                kind.model_validate_json(data)
        except (ValueError, LookupError, TypeError):
            return False
        return isinstance(fields, dict)

    return is_whole


def _is_checkpoint(directory: RobotDirectory, data: bytes) -> bool:
    try:
        key = directory.enrolment.ledger_key
    except InputError:  # it is judged once the robot has enrolled again
        return data.endswith(b"\n")
    try:
        Checkpoint.verified(data.decode(), key)
    except (InputError, RefusedError, ValueError):
        return False
    return True


def _delete(directory: RobotDirectory, path: Path) -> None:
    remove(path)


def _without_consent(directory: RobotDirectory, path: Path) -> None:
    """The next orders bring consent. No log is counted again, or its day would be sent twice."""
    last = max((log.number for log in EpisodeStore(directory).logs()), default=0)
    directory.spares.write(path, RobotState(reviewed=last).to_json())


def _hold_everything(directory: RobotDirectory, path: Path) -> None:
    """Until the next orders say what is held, nothing is used and nothing expires."""
    restrictions.keep(directory, (RestrictedPeriod(period=Period(), hold=True),), 1.0)


def _always(directory: RobotDirectory) -> bool:
    return True


_DISPOSABLE = (
    "meter.json",
    "tally.json",
    "inbox.json",
    erased_counts.FILE,
    timekeeping.FILE,
    "trusted/*.json",
)
_FILES = {
    KEYS: _File(_json(RobotKeys), has_spare=True, expected=_always),
    "pass.json": _File(_json(Pass), has_spare=True),
    "enrolment.json": _File(_json(Enrolment), has_spare=True),
    "state.json": _File(_json(RobotState), True, _without_consent, _always),
    restrictions.FILE: _File(_json(restrictions.Restrictions), True, _hold_everything),
    continuity.FILE: _File(_json(continuity.ContinuityRecord), True, _delete),
    "policies/slots.json": _File(_json(Index), has_spare=True),  # or the next update writes it
    origins.FILE: _File(_json(), has_spare=True),  # or all earlier time counts as spent
    ledger_monitor.KEPT: _File(_is_checkpoint, True, _delete),
    # It pauses the robot even when damaged.
    ledger_monitor.CONFLICT: _File(_is_checkpoint, has_spare=True),
    **dict.fromkeys(_DISPOSABLE, _File(_json(), replace=_delete)),
}


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        facts = path.stat()
    except FileNotFoundError:
        return None
    return facts.st_ino, facts.st_size, facts.st_ctime_ns
