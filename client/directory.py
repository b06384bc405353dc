"""A robot's directory: its settings, keys, state, logs, budget and policy slots."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import AwareDatetime, Field

from covey.client.settings import RobotSettings
from covey.client.spares import Spares, content
from covey.core.errors import InputError
from covey.core.protocol import tls
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Enrolment
from covey.core.protocol.grants import Gap, Withdrawal
from covey.core.protocol.identity import Identity
from covey.core.system import locks
from covey.core.system.clock import Clock, SystemClock
from covey.core.system.files import (
    make_folder,
    make_private,
    read_json,
    read_toml,
    remove,
    sync_file,
    sync_folder,
    write_atomically,
    write_toml,
)
from covey.core.values import Bytes32, Digest, Value

KEYS = "keys.json"
ENROL_AGAIN = (
    "get a token with `covey fleet invite ROBOT --again`, and run `covey robot enroll` in this "
    "folder, which keeps its episodes and its budget"
)
_REPAIR = "`covey robot status` repairs it, and so does the service"
_WITHDRAWAL = re.compile(r"withdrawal_[0-9]+_([0-9a-f]+)_([a-z+]+)_(-?[0-9]+)?")
_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_V = TypeVar("_V", bound=Value)


class RobotState(Value):
    format: Literal[1] = 1
    consent: frozenset[Purpose] = frozenset()
    granted: dict[Purpose, AwareDatetime] = Field(default_factory=dict)  # without a break since
    ends: dict[Purpose, AwareDatetime] = Field(default_factory=dict)
    gaps: tuple[Gap, ...] = ()
    step_s: float = 1.0  # of the control loop, which says how long an episode lasted
    restricted: bool = False
    withdrawals: tuple[Withdrawal, ...] = ()  # made on this robot
    heard: int = 0  # how many of them the server has confirmed
    # When the subjects changed, each time with the last log when the robot heard of it.
    handovers: tuple[tuple[AwareDatetime, int], ...] = ()
    witnessed: date | None = None  # when it last checked the ledger
    searched: int = 0  # only 0.1.0 sets it
    reviewed: int = 0  # the last log of the last day that was counted
    reverts: tuple[int, ...] = ()  # the releases whose revert it has dealt with
    critical: tuple[date, int] | None = None  # only 0.1.0 sets it

    @property
    def consent_since(self) -> datetime | None:
        return self.handovers[-1][0] if self.handovers else None

    @property
    def inherited(self) -> int:
        """The last log that was recorded under earlier subjects' consent."""
        return self.handovers[-1][1] if self.handovers else 0

    @property
    def unheard(self) -> tuple[Withdrawal, ...]:
        return self.withdrawals[self.heard :]

    def without(self, purposes: Collection[Purpose]) -> Self:
        granted, ends = (
            {purpose: time for purpose, time in times.items() if purpose not in purposes}
            for times in (self.granted, self.ends)
        )
        rest = {"consent": self.consent.difference(purposes), "granted": granted, "ends": ends}
        return self.model_copy(update=rest)

    def after(self, withdrawal: Withdrawal) -> Self:
        if any(known.id == withdrawal.id for known in self.withdrawals):
            return self
        withdrawals = (*self.withdrawals, withdrawal)
        return self.without(withdrawal.ended).model_copy(update={"withdrawals": withdrawals})

    def at(self, now: datetime) -> Self:
        """Consent runs out by the robot's own clock."""
        ended = [purpose for purpose, end in self.ends.items() if end <= now]
        return self.without(ended) if ended else self

    def allowed_from_s(self, purpose: Purpose) -> float:
        """What happened earlier is not covered. Infinite without consent."""
        unrecorded = [gap.until for gap in self.gaps if gap.purpose == Purpose.RECORD]
        times = [self.granted.get(purpose), *unrecorded]
        return max(time.timestamp() if time else math.inf for time in times)


class Pass(Value):
    """What lets the robot reach its server. Both are DER."""

    format: Literal[1] = 1
    authority: bytes
    certificate: bytes


class RobotKeys(Value):
    format: Literal[1] = 1
    signing: Bytes32
    wrapping: Bytes32
    tls: Bytes32
    token: Digest | None = None  # that they were made for


class RobotDirectory:
    """Reads and writes the settings, keys and consent state in a robot's directory."""

    def __init__(self, path: Path, keys: str = KEYS, clock: Clock | None = None) -> None:
        self.spares = Spares(path)
        self.path, self._clock = path, clock or SystemClock()
        self.settings = self._read_settings()
        make_private(path)
        self.logs = path / "logs"
        self.budget = path / "budget.json"
        self.sent = path / "sent.jsonl"
        self.tally = path / "tally.json"
        self.outbox = path / "outbox"
        self.policies = path / "policies"
        self.trusted = path / "trusted"  # TUF metadata
        self._keys_file = path / keys
        self._state = path / "state.json"

    @classmethod
    def create(cls, path: Path, settings: RobotSettings) -> "RobotDirectory":
        make_folder(path)
        make_private(path)
        Spares(path).write(path / "state.json", RobotState().to_json())
        write_toml(path / "robot.toml", settings)
        directory = cls(path)
        directory.make_keys()
        return directory

    def spare_settings(self) -> None:
        """Keep a spare of robot.toml, unless it is cut short. InputError if it is not valid."""
        data = (path := self.path / "robot.toml").read_bytes()
        read_toml(RobotSettings, path)
        if not self._is_cut(path):
            self.spares.refresh(path, data)

    def _read_settings(self) -> RobotSettings:
        path = self.path / "robot.toml"
        if self._is_cut(path):
            self.spares.note(path.name)
            with suppress(FileNotFoundError):  # another process may have been first
                self.spares.put_back(path)
        was_made = (self.path / KEYS).exists()
        if not path.is_file():
            raise InputError(
                f"{path}: missing; put back your copy, or {ENROL_AGAIN}"
                if was_made
                else f"{self.path}: not a robot directory, for it has no robot.toml; "
                "name one with --dir"
            )
        try:
            return read_toml(RobotSettings, path)
        except InputError as error:
            if self.spares.of(path).exists():
                raise InputError(
                    f"{error}. Or delete it, and the last good one is put back"
                ) from None
            if was_made:
                raise InputError(f"{error}. If it is damaged, delete it, {ENROL_AGAIN}") from None
            raise

    def _is_cut(self, settings: Path) -> bool:
        """Whether robot.toml is only the beginning of its spare, which may still be valid TOML.

        An edit that removes the last settings of the last table does not count.
        """
        whole = content(self.spares.of(settings)) or b""
        left = (content(settings) or b"").rstrip(b"\0")
        lost = whole.removeprefix(left) if whole.startswith(left) else b""
        return bool(lost.strip()) and (b"\n[" in b"\n" + lost or not left.endswith(b"\n"))

    def make_keys(self, token: str | None = None) -> None:
        keys = RobotKeys(
            signing=os.urandom(32), wrapping=os.urandom(32), tls=tls.new_secret(), token=token
        )
        if self._keys_file.name == KEYS:
            self.spares.write(self._keys_file, keys.to_json(), private=True)
        else:
            write_atomically(self._keys_file, keys.to_json(), private=True)

    def has_keys_for(self, token: str) -> bool:
        try:
            return read_json(RobotKeys, self._keys_file).token == token
        except (FileNotFoundError, InputError):
            return False

    @property
    def state(self) -> RobotState:
        withdrawals = self._withdrawals()  # first, since one goes once it is in the file
        return self._current(_read(RobotState, self._state, _REPAIR), withdrawals)

    def update_state(self, **changes: object) -> None:
        self.change_state(lambda state: changes)

    def change_state(self, changes: Callable[[RobotState], Mapping[str, object]]) -> None:
        """Under a lock, so that the service cannot write over a withdrawal."""
        with self.locked():
            withdrawals, stored = self._withdrawals(), _read(RobotState, self._state, _REPAIR)
            state = self._current(stored, withdrawals)
            if (changed := RobotState.model_validate({**dict(state), **changes(state)})) != stored:
                try:
                    self.spares.write(self._state, changed.to_json())
                except OSError:
                    with suppress(OSError):
                        self._narrow_in_place(stored, stored.consent - changed.consent)
                    raise
            heard = {withdrawal.id for withdrawal in changed.withdrawals[: changed.heard]}
            remove(*(path for path, withdrawal in withdrawals.items() if withdrawal.id in heard))

    def add_withdrawal(self, withdrawal: Withdrawal) -> None:
        """Keep it in the name of an empty file, until the server has it.

        That takes no room on a full disk, and there is nothing in it to be cut short.
        """
        time = (withdrawal.time - _EPOCH) // _TICK if withdrawal.time else ""
        with self.locked():
            number = max((int(path.name.split("_")[1]) for path in self._withdrawals()), default=0)
            purposes = "+".join(withdrawal.purposes)
            path = self.path / f"withdrawal_{number + 1:06d}_{withdrawal.id}_{purposes}_{time}"
            try:
                path.touch()
            except OSError:  # there may be no inode left either, so rename an expendable file
                spare = self.spares.of(self.path / "enrolment.json")
                candidates = spare, *spare.parent.glob("*"), self.budget.with_suffix(".lock")
                if (given := next((file for file in candidates if file.exists()), None)) is None:
                    raise
                given.replace(path)
            sync_folder(self.path)

    def locked(self) -> AbstractContextManager[int]:
        """Keep other threads and processes from changing the state. It cannot be nested."""
        return locks.locked(self.path)

    def _withdrawals(self) -> dict[Path, Withdrawal]:
        matches = (_WITHDRAWAL.fullmatch(name) for name in sorted(os.listdir(self.path)))  # noqa: PTH208
        return {
            self.path / match[0]: Withdrawal(
                id=match[1],
                purposes=tuple(map(Purpose, match[2].split("+"))),
                time=_EPOCH + int(match[3]) * _TICK if match[3] else None,
            )
            for match in matches
            if match
        }

    def _current(self, state: RobotState, withdrawals: Mapping[Path, Withdrawal]) -> RobotState:
        for withdrawal in withdrawals.values():
            state = state.after(withdrawal)
        return state.at(self._clock.now())

    def _narrow_in_place(self, stored: RobotState, ended: Collection[Purpose]) -> None:
        """On a full disk, end consent in the blocks that the file has, for other programs."""
        if ended:
            with self._state.open("r+b") as file:
                size = os.fstat(file.fileno()).st_size
                file.write(stored.without(ended).to_json().ljust(size))
                sync_file(file)

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._keys.signing)

    @cached_property
    def wrapping_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self._keys.wrapping)

    @property
    def tls_secret(self) -> bytes:
        return self._keys.tls

    @property
    def tls_key(self) -> str:
        return tls.public_pem(tls.private_key(self.tls_secret).public_key()).decode()

    @property
    def fleet_pass(self) -> Pass:
        if not any((self.path / name).exists() for name in ("pass.json", "enrolment.json")):
            raise InputError(f"{self.path}: not enrolled; run `covey robot enroll TOKEN`")
        return _read(Pass, self.path / "pass.json", ENROL_AGAIN)

    def keep(self, fleet_pass: Pass) -> None:
        self.spares.write(self.path / "pass.json", fleet_pass.to_json())

    @property
    def identity(self) -> Identity:
        return Identity(
            robot=self.settings.name,
            signing_key=self.signing_key.public_key().public_bytes_raw(),
            wrapping_key=self.wrapping_key.public_key().public_bytes_raw(),
        )

    @cached_property
    def enrolment(self) -> Enrolment:
        return _read(Enrolment, self.path / "enrolment.json", ENROL_AGAIN)

    def pin(self, enrolment: Enrolment) -> None:
        self.spares.write(self.path / "enrolment.json", enrolment.to_json())

    @cached_property
    def _keys(self) -> RobotKeys:
        return _read(RobotKeys, self._keys_file, ENROL_AGAIN)


def _read(kind: type[_V], path: Path, remedy: str) -> _V:
    try:
        return read_json(kind, path)
    except FileNotFoundError:
        raise InputError(f"{path}: missing; {remedy}") from None
    except InputError as error:
        if "upgrade Covey" in str(error):
            raise
        raise InputError(f"{path}: damaged; {remedy}") from None
