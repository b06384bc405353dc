"""The robot's own account of the privacy that it has spent. There are no refunds."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from filelock import FileLock
from pydantic import AwareDatetime, Field, NonNegativeFloat, NonNegativeInt, model_validator

from covey.client.settings.floor import Floor
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.gateway import Period
from covey.core.system.files import read_json, write_atomically
from covey.core.values import Value
from covey.privacy.dp.plan import Plan, epsilon_of

_UNPROTECTED = 1e9  # the cost on record for what was released without noise


class BelowFloorError(RefusedError):
    pass


class BudgetLostError(RefusedError):
    pass


class Account(Value):
    """Costs as `privacy.dp.accounting` defines them."""

    format: Literal[1, 2] = 2
    robot: NonNegativeFloat = 0.0
    robot_level: NonNegativeFloat = 0.0  # the part of `robot` from runs whose unit is the robot
    episodes: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    charges: NonNegativeInt = 0  # one for each answer, so that it says nothing of the episodes
    retired: AwareDatetime | None = None  # when it found that it had lost some charges

    def has_retired(self, lasted: Period) -> bool:
        """Whether an episode of that time may be one of those whose charges were lost."""
        return self.retired is not None and lasted.overlaps(Period(until=self.retired))

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        """Format 1 did not tell the units of its runs apart, so all of them count."""
        if isinstance(fields, dict) and fields.get("format") == 1:
            return fields | {"format": 2, "robot_level": fields.get("robot", 0.0)}
        return fields


class Budget:
    def __init__(self, path: Path, floor: Floor) -> None:
        self._path, self._floor = path, floor

    def open_account(self) -> None:
        """Only for a new robot: an account opened later would forget what was spent."""
        write_atomically(self._path, Account().to_json())

    def account(self) -> Account:
        try:
            return read_json(Account, self._path)
        except (OSError, InputError) as error:
            raise BudgetLostError(
                f"this robot cannot train without its budget: {error}. "
                "`covey robot new-budget` opens one for the episodes that it records from then on"
            ) from None

    def replace_lost(self, episodes: Sequence[str], now: datetime) -> None:
        """Open an account in place of a lost one, with everything up to now taken as spent."""
        with self._locked():
            try:
                self.account()
            except BudgetLostError:
                self._write_retired(Account(), episodes, now)
            else:
                raise InputError(f"{self._path}: it is whole, and a budget is never renewed")

    def retire(self, episodes: Sequence[str], now: datetime, charges: int) -> None:
        """The account lacks some of the server's `charges`. Any unit may have paid for them."""
        with self._locked():
            caught_up = self.account().model_copy(update={"charges": charges})
            self._write_retired(caught_up, episodes, now)

    def most_spent(self) -> float:
        """The cost of the unit that has spent most, or may have."""
        account, floor = self.account(), self._floor
        costs = [account.robot] if floor.unit == "robot" else account.episodes.values()
        return max([*costs, floor.most if account.retired else 0.0])

    def tenths_left(self, episodes: Sequence[str]) -> int | None:
        """Of the robot's budget, or on average of its episodes'. Rounded, to hide counts."""
        account, floor = self.account(), self._floor
        spent = [account.episodes.get(episode, 0.0) for episode in episodes]
        if not (spent := [account.robot] if floor.unit == "robot" else spent):
            return None
        return round(10 * fmean(max(1 - cost / floor.most, 0) if cost else 1 for cost in spent))

    def epsilon_left(self, episodes: Sequence[str]) -> float | None:
        """The most that any of these episodes can still pay, rounded up to a tenth."""
        if not episodes or self._floor.unit == "robot":
            return None
        spent = self.account().episodes
        left = self._floor.most - min(spent.get(episode, 0.0) for episode in episodes)
        return math.ceil(10 * epsilon_of(left) - 1e-6) / 10

    def affordable(self, plan: Plan, episodes: Sequence[str], first: int = 0) -> list[str]:
        """The episodes that can pay for every sum from `first` on. The others are retired."""
        floor, account, releases = self._floor, self.account(), plan.releases_from(first)
        if objection := floor.objection(plan):
            raise BelowFloorError(objection)
        self._require_robot_level(plan, account, releases)
        if floor.unit == "episode":
            spent = account.episodes
            return [name for name in episodes if floor.affords(plan, spent.get(name, 0), releases)]
        if account.retired or not floor.affords(plan, account.robot, releases):
            raise BelowFloorError("the budget is spent")
        return list(episodes)

    def charge(self, plan: Plan, episodes: Sequence[str], releases: int) -> None:
        """Returns once the charge is on disk."""
        with self._locked():
            account = self.account()
            spent = {episode: account.episodes.get(episode, 0.0) for episode in episodes}
            most = account.robot if self._floor.unit == "robot" else max(spent.values(), default=0)
            if not self._floor.affords(plan, most, releases):
                raise BelowFloorError("the budget is spent")
            self._require_robot_level(plan, account, releases)
            robot, episode = (releases * plan.release_cost(unit) for unit in ("robot", "episode"))
            costs = {name: min(cost + episode, _UNPROTECTED) for name, cost in spent.items()}
            charged = Account(
                charges=account.charges + 1,
                retired=account.retired,
                robot=min(account.robot + robot, _UNPROTECTED),
                robot_level=account.robot_level + (robot if plan.unit == "robot" else 0.0),
                episodes=account.episodes | costs,
            )
            write_atomically(self._path, charged.to_json())

    def _require_robot_level(self, plan: Plan, account: Account, releases: int) -> None:
        """New episodes bring new budgets, but never for a promise about the whole robot."""
        if plan.unit == "robot" and (
            account.retired or not self._floor.affords(plan, account.robot_level, releases, "robot")
        ):
            raise BelowFloorError("the budget for runs at robot level is spent")

    def _write_retired(self, account: Account, episodes: Sequence[str], now: datetime) -> None:
        most, costs = self._floor.most, dict.fromkeys(episodes, 0.0) | account.episodes
        retired = Account(
            robot=max(account.robot, most),
            robot_level=max(account.robot_level, most),
            episodes={name: max(cost, most) for name, cost in costs.items()},
            charges=account.charges,
            retired=max(now, account.retired or now),
        )
        write_atomically(self._path, retired.to_json())

    def _locked(self) -> FileLock:
        return FileLock(self._path.with_suffix(".lock"))
