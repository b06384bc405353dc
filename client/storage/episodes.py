"""The episodes that the robot trains on, one Parquet file each."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from pathlib import Path

from covey.client.directory import RobotDirectory, RobotState
from covey.client.storage import erased_counts, origins, restrictions, timekeeping
from covey.client.storage.budget import Budget, BudgetLostError
from covey.client.storage.origins import Origins
from covey.client.storage.restrictions import Restrictions
from covey.core.episode import (
    ACTION,
    Episode,
    EpisodeHeader,
    Origin,
    pack,
    read_episode,
    read_header,
)
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import DATED_S, Period
from covey.core.system import locks
from covey.core.system.files import make_folder, remove, write_atomically
from covey.core.system.progress import Progress, silent


@dataclass(frozen=True, order=True)
class StoredEpisode:
    number: int  # in the order of recording
    id: str
    path: Path

    def read(self) -> Episode:
        return read_episode(self.path)

    @property
    def header(self) -> EpisodeHeader:
        """Read without the steps, and cached. InputError if the file is damaged."""
        return _header(self.path, self.path.stat().st_mtime_ns)

    def lasted(self, step_s: float = 0.0) -> Period:
        """The period that it covers. That is unknown if it is damaged, or has no date and none was
        stated. `step_s` is the length of a control step.
        """
        try:
            header = self.header
            if not header.is_dated:
                return header.period or Period()
            last, steps = header.period.until if header.period else None, 1
            if last is None:
                last, steps = header.started, _steps(self, self.path.stat().st_mtime_ns)
        except (InputError, FileNotFoundError):
            return Period()
        return Period(since=header.started, until=last + timedelta(seconds=steps * step_s))

    def serves(self, state: RobotState, purpose: Purpose) -> bool:
        """It lies in no gap of consent to that, or to recording."""
        if not any(gap.purpose in (purpose, Purpose.RECORD) for gap in state.gaps):
            return True
        period = self.lasted(state.step_s)
        with suppress(InputError, FileNotFoundError):
            if period.until is None:  # it is no younger than its import
                period = Period(until=self.header.received)
        return not lies_in_gap(period, state, purpose)

    def origin(self, step_s: float = 0.0) -> Origin | None:
        """None if it is damaged."""
        try:
            if not (header := self.header).is_dated:
                return header.origin or origins.undated(self.read())
        except (InputError, FileNotFoundError):
            return None
        return origins.dated(header.period or self.lasted(step_s))

    def is_under(self, kept: Restrictions) -> bool:
        return bool(kept.every) and kept.cover(self.lasted(kept.step_s))


@lru_cache(maxsize=2**14)
def _header(path: Path, _written_ns: int) -> EpisodeHeader:
    return read_header(path)


@lru_cache(maxsize=2**14)
def _steps(log: StoredEpisode, _written_ns: int) -> int:
    """Every check-in asks for it."""
    return len(log.read().channels[ACTION])


def lies_in_gap(period: Period, state: RobotState, purpose: Purpose) -> bool:
    """Whether some of a period may have lacked consent to a purpose, or to recording.

    An unknown time lies in every gap but the one before a first grant: its import, under that
    grant, is all that is known of it.
    """
    return any(
        gap.overlaps(period.since, period.until)
        for gap in state.gaps
        if gap.purpose in (purpose, Purpose.RECORD) and (gap.since or period.since)
    )


def import_period(
    state: RobotState, stated: Period | None, arrived: datetime, how: str
) -> Period | None:
    """Check what an importer states of a log without dates. `how` says how to state a period.

    It may state none only if no consent to record or train has ever had a gap on this robot.
    """
    if stated is None:
        if lies_in_gap(Period(), state, Purpose.TRAIN):
            raise InputError(
                "it has no dates, and consent to record or to train has had a gap on this robot; "
                f"state when it was recorded, {how}"
            )
        return None
    since, until = stated.since, stated.until
    if not (since and until and since.timestamp() > DATED_S and since <= min(until, arrived)):
        raise InputError(
            f"the period of its recording needs a start in the past and a later end; state it {how}"
        )
    if (changed_hands := state.consent_since) and since < changed_hands:
        raise InputError(
            f"its period begins before {changed_hands.isoformat(timespec='seconds')}, when this "
            "robot's subjects changed, and their consent does not cover the time before; "
            f"if it was recorded later, state that {how}"
        )
    return Period(since=since, until=min(until, arrived))


class EpisodeStore:
    def __init__(self, directory: RobotDirectory) -> None:
        self._directory = directory

    def record(self, *episodes: Episode) -> int:
        """Keep new episodes, if the owner allows it, and say how many were not kept already."""
        return self._keep(episodes, list)

    def take_in(
        self, episodes: Sequence[Episode], step_s: float = 0.0, progress: Progress = silent
    ) -> int:
        """As `record`, for episodes that were read from a log, and so may have been read before.

        One is left out if its seconds already have a budget under another id.
        """
        return self._keep(episodes, partial(self._unrepeated, step_s=step_s), progress)

    def _keep(
        self,
        episodes: Sequence[Episode],
        choose: Callable[[list[Episode]], list[Episode]],
        progress: Progress = silent,
    ) -> int:
        if not episodes or Purpose.RECORD not in self._directory.state.consent:
            return 0
        make_folder(self._directory.logs)
        with self.locked():
            if Purpose.RECORD not in self._directory.state.consent:  # it ended during the wait
                return 0
            known, last = {log.id for log in self.logs()}, self.last_number
            new: dict[str, Episode] = {}
            for episode in episodes:
                if (name := episode.id) not in known:
                    new.setdefault(name, episode)
            chosen = choose(list(new.values())) if new else []
            for number, episode in enumerate(chosen, start=last + 1):
                path = self._directory.logs / f"{number:08d}-{episode.id}.parquet"
                write_atomically(path, pack(episode.header, episode.channels), private=True)
                progress("Storing episodes", number - last, len(chosen))
        return len(chosen)

    def _unrepeated(self, episodes: list[Episode], step_s: float) -> list[Episode]:
        kept = Origins(filter(None, (log.origin(step_s) for log in self.logs())))
        gone, charged = Origins(origins.spent(self._directory)), self._charged() or ()
        chosen = []
        for episode in episodes:
            header = episode.header
            if header.is_dated:
                origin = origins.dated(header.period or Period(since=header.started))
            else:
                origin = origins.undated(episode)
                header = header.model_copy(update={"origin": origin})
            if not (kept.repeats(origin) or (episode.id not in charged and gone.repeats(origin))):
                kept.add(origin)
                chosen.append(replace(episode, header=header))
        return chosen

    def discard(self, logs: Collection[StoredEpisode]) -> None:
        """Remove logs, and remember which seconds have been charged. Call it under the lock."""
        if logs:
            charged, step_s = self._charged(), self._directory.state.step_s
            charged_logs = (log for log in logs if charged is None or log.id in charged)
            paid = list(filter(None, (log.origin(step_s) for log in charged_logs)))
            origins.remember(self._directory, paid)
            remove(*(log.path for log in logs))
            origins.remember(self._directory, paid)  # a full disk may have had no room before

    def _charged(self) -> Collection[str] | None:
        """None if the budget is lost."""
        try:
            return Budget(self._directory.budget, self._directory.settings.floor).account().episodes
        except BudgetLostError:
            return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from adding or erasing logs. It cannot be nested."""
        with ExitStack() as held:
            with suppress(FileNotFoundError):  # there are none, and a full disk may refuse a folder
                held.enter_context(locks.locked(self._directory.logs))
            yield

    def logs(self) -> list[StoredEpisode]:
        """Oldest first."""
        paths = self._directory.logs.glob(f"{'[0-9]' * 8}-*.parquet")
        return sorted(StoredEpisode(int(path.name[:8]), path.stem[9:], path) for path in paths)

    def usable_logs(self, purpose: Purpose = Purpose.TRAIN) -> list[StoredEpisode]:
        """Those that the present subjects' consent covers, and that are not restricted."""
        state, kept = self._directory.state, restrictions.read(self._directory)
        theirs = (log for log in self.logs() if log.number > state.inherited)
        return [log for log in theirs if log.serves(state, purpose) and not log.is_under(kept)]

    @property
    def last_number(self) -> int:
        logs, state = self.logs(), self._directory.state
        return max(logs[-1].number if logs else 0, state.reviewed, state.inherited)

    def expire(self, keep_days: int) -> None:
        """Remove those that were stored that long ago, in time that the robot can be sure of."""
        now = timekeeping.counted_time(self._directory, datetime.fromtimestamp(time.time(), UTC))
        oldest_s, kept = now.timestamp() - keep_days * 86_400, restrictions.read(self._directory)
        old = (log for log in self.logs() if log.path.stat().st_mtime < oldest_s)
        if going := [log for log in old if not log.is_under(kept)]:
            with self.locked():
                self.discard(going)
            logging.getLogger(__name__).info("%d episodes have expired", len(going))

    def erase(self, period: Period, erasure: str) -> bool:
        """Remove the period's logs, with any that a power cut left half written.

        They are counted under the name of the `erasure`.
        """
        handovers = self._directory.state.handovers  # numbers tell, even if the clock was wrong
        earlier = [last for when, last in handovers if period.since and when <= period.since]
        later = [last for when, last in handovers if period.until and when >= period.until]
        after, upto = max(earlier, default=0), min(later, default=math.inf)
        return self._erase(
            erasure, lambda log: after < log.number <= upto or period.overlaps(log.lasted())
        )

    def erase_visit(self, visit: Period, step_s: float, erasure: str) -> bool:
        return self._erase(erasure, lambda log: visit.overlaps(log.lasted(step_s)))

    def _erase(self, erasure: str, goes: Callable[[StoredEpisode], bool]) -> bool:
        """True if a hold spared one."""
        with self.locked():
            theirs, holds = set(filter(goes, self.logs())), restrictions.read(self._directory).holds
            spared = {log for log in theirs if log.is_under(holds)}
            going = [log.path.name for log in theirs - spared]
            with erased_counts.counting(self._directory, erasure, going):
                self.discard(theirs - spared)
            remove(*self._directory.logs.glob(".partial-*"))
        return bool(spared)
