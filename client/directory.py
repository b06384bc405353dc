"""A robot's directory: its settings, keys, state, logs, budget and policy slots."""

import fcntl
import math
import os
from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import AwareDatetime, Field

from covey.client.settings import Settings
from covey.core import tls
from covey.core.clock import Clock, SystemClock
from covey.core.consent import Purpose
from covey.core.errors import InputError
from covey.core.files import read_json, read_toml, write_atomically, write_toml
from covey.core.gateway import Enrolment
from covey.core.grants import Gap, Withdrawal
from covey.core.identity import Identity
from covey.core.values import Bytes32, Digest, Value

KEYS = "keys.json"


class State(Value):
    format: Literal[1] = 1
    consent: frozenset[Purpose] = frozenset()
    granted: dict[Purpose, AwareDatetime] = Field(default_factory=dict)  # without a break since
    ends: dict[Purpose, AwareDatetime] = Field(default_factory=dict)
    gaps: tuple[Gap, ...] = ()
    step_s: float = 1.0  # of the control loop, which says whether an episode ran into a gap
    restricted: bool = False
    withdrawals: tuple[Withdrawal, ...] = ()  # made on this robot
    heard: int = 0  # how many of them the server has confirmed
    handovers: tuple[
        tuple[AwareDatetime, int], ...
    ] = ()  # each with the last log when it was heard
    witnessed: date | None = None  # when it last checked the ledger
    searched: int = 0  # the last log that was searched for critical events
    reviewed: int = 0  # the last log of the last day that was counted
    reverts: tuple[int, ...] = ()  # the releases whose revert it has dealt with
    critical: tuple[date, int] | None = None  # how many clips of them the latest day has had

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
            {purpose: time for purpose, time in each.items() if purpose not in purposes}
            for each in (self.granted, self.ends)
        )
        rest = {"consent": self.consent.difference(purposes), "granted": granted, "ends": ends}
        return self.model_copy(update=rest)

    def at(self, now: datetime) -> Self:
        """Consent runs out by the robot's own clock."""
        ended = [purpose for purpose, end in self.ends.items() if end <= now]
        return self.without(ended) if ended else self

    def allowed_from_s(self, purpose: Purpose) -> float:
        """What happened earlier is not covered. Infinite without consent."""
        unrecorded = [each.until for each in self.gaps if each.purpose == Purpose.RECORD]
        times = [self.granted.get(purpose), *unrecorded]
        return max(each.timestamp() if each else math.inf for each in times)


class Pass(Value):
    """What lets the robot reach its server. Both are DER."""

    format: Literal[1] = 1
    authority: bytes
    certificate: bytes


class _Keys(Value):
    format: Literal[1] = 1
    signing: Bytes32
    wrapping: Bytes32
    tls: Bytes32
    token: Digest | None = None  # that they were made for


class RobotDirectory:
    def __init__(self, path: Path, keys: str = KEYS, clock: Clock | None = None) -> None:
        if not (path / "robot.toml").is_file():
            raise InputError(
                f"{path}: not a robot directory, for it has no robot.toml; name one with --dir"
            )
        self.path, self._clock = path, clock or SystemClock()
        self.settings = read_toml(Settings, path / "robot.toml")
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
    def create(cls, path: Path, settings: Settings) -> "RobotDirectory":
        write_atomically(path / "state.json", State().to_json())
        write_toml(path / "robot.toml", settings)
        (made := cls(path)).make_keys()
        return made

    def make_keys(self, token: str | None = None) -> None:
        keys = _Keys(
            signing=os.urandom(32), wrapping=os.urandom(32), tls=tls.new_secret(), token=token
        )
        write_atomically(self._keys_file, keys.to_json(), private=True)

    def has_keys_for(self, token: str) -> bool:
        try:
            return read_json(_Keys, self._keys_file).token == token
        except (FileNotFoundError, InputError):
            return False

    @property
    def state(self) -> State:
        return read_json(State, self._state).at(self._clock.now())

    def update_state(self, **changes: object) -> None:
        self.change_state(lambda state: changes)

    def change_state(self, changes: Callable[[State], Mapping[str, object]]) -> None:
        """Under a lock, so that the service cannot write over a withdrawal."""
        lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            state = (stored := read_json(State, self._state)).at(self._clock.now())
            if (changed := State.model_validate({**dict(state), **changes(state)})) != stored:
                write_atomically(self._state, changed.to_json())
        finally:
            os.close(lock)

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
        if not (self.path / "pass.json").exists():
            raise InputError(f"{self.path}: not enrolled; run `covey robot enroll TOKEN`")
        return read_json(Pass, self.path / "pass.json")

    def keep(self, fleet_pass: Pass) -> None:
        write_atomically(self.path / "pass.json", fleet_pass.to_json())

    @property
    def identity(self) -> Identity:
        return Identity(
            robot=self.settings.name,
            signing_key=self.signing_key.public_key().public_bytes_raw(),
            wrapping_key=self.wrapping_key.public_key().public_bytes_raw(),
        )

    @cached_property
    def enrolment(self) -> Enrolment:
        return read_json(Enrolment, self.path / "enrolment.json")

    def pin(self, enrolment: Enrolment) -> None:
        write_atomically(self.path / "enrolment.json", enrolment.to_json())

    @cached_property
    def _keys(self) -> _Keys:
        return read_json(_Keys, self._keys_file)
