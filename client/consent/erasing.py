"""Carry out erasure orders on the robot. It can be cut off at any point, and run again.

A subject's own period takes all that the robot has from it. A visit takes the episodes and clips
that overlap it, and the packages and bags that it lies in. A legal hold spares what it overlaps.
"""

import json
from contextlib import suppress
from datetime import date, datetime

from covey.client import door
from covey.client.directory import RobotDirectory
from covey.client.storage import (
    clip_index,
    erased_counts,
    origins,
    restrictions,
    retention,
    timekeeping,
)
from covey.client.storage.episodes import EpisodeStore
from covey.client.updates.slots import Slots
from covey.core.protocol.gateway import UNKNOWN_DAY, ErasureOrder, ErasureReceipt, Period
from covey.core.protocol.identity import sign
from covey.core.system import temporary
from covey.core.system.files import remove, write_atomically

_IMPERSONAL = "kept: it is about no person"
FILES = {
    **dict.fromkeys(
        ("days", "imports", "inbox.json", "logs", "outbox", clip_index.FOLDER), "erased"
    ),
    **dict.fromkeys(("sent.jsonl", "tally.json"), "erased"),
    **dict.fromkeys(
        ("budget.json", "budget.lock", origins.FILE), "kept: or the budget could be spent again"
    ),
    **dict.fromkeys(("state.json", restrictions.FILE), "kept: it says what is allowed"),
    erased_counts.FILE: "kept: it holds only the number of episodes that each erasure removed",
    timekeeping.FILE: _IMPERSONAL,
    **dict.fromkeys(
        ("continuity.json", "spare"), "kept: they are copies of kept files, or list erasures"
    ),
    "policies": "kept: erasure is not unlearning",
    **dict.fromkeys(("robot.toml", "keys.json", "keys.next.json", "pass.json"), _IMPERSONAL),
    **dict.fromkeys(("enrolment.json", "trusted", "meter.json", "service.lock"), _IMPERSONAL),
    **dict.fromkeys(("checkpoint.txt", "checkpoint-conflict.txt", "conditions.json"), _IMPERSONAL),
}


def erase(directory: RobotDirectory, period: Period, erasure: str) -> bool:
    """True if a hold spared something. The budget stays, or it could be spent again."""
    spared = _erase_recordings(directory, period) | EpisodeStore(directory).erase(period, erasure)
    spared |= _erase_sent(directory, period, is_visit=False)
    _erase_clip_index(directory, period)
    remove(directory.tally)
    _clear_strays(directory)
    Slots(directory.policies).forget_outcomes()
    return spared


def carry_out(directory: RobotDirectory, order: ErasureOrder, step_s: float) -> ErasureReceipt:
    def is_theirs(clip: str) -> bool:
        return any(map(clip_index.taken(directory, clip).overlaps, order.visits))

    spared = [erase(directory, period, order.id) for period in order.periods]
    for visit in order.visits:
        waiting = (item for item in directory.outbox.glob("*") if item.suffix != ".health")
        remove(*(item for item in waiting if is_theirs(item.stem.rpartition("-")[2])))
        spared += [
            _erase_recordings(directory, visit),
            EpisodeStore(directory).erase_visit(visit, step_s, order.id),
            _erase_sent(directory, visit, is_visit=True),
        ]
        _erase_clip_index(directory, visit)
        _clear_strays(directory)
    named = tuple(filter(is_theirs, order.clips))
    episodes = erased_counts.episodes(directory, order.id)
    receipt = ErasureReceipt(erasure=order.id, clips=named, held=any(spared), episodes=episodes)
    signature = sign(directory.signing_key, "erasure", receipt.statement.encode())
    return receipt.model_copy(update={"signature": signature})


def _erase_recordings(directory: RobotDirectory, period: Period) -> bool:
    from covey.client.logs.inbox import Inbox  # it loads the readers of bags

    return retention.erase(directory, period) | Inbox(directory).erase(period)


def _clear_strays(directory: RobotDirectory) -> None:
    """A power cut may have left a copy of anyone's data."""
    temporary.clear(temporary.strays(directory.path, is_coveys=True))
    temporary.clear(temporary.strays_under(directory.outbox))
    temporary.clear_strays(temporary.system_folder())


def _erase_clip_index(directory: RobotDirectory, period: Period) -> None:
    notes = clip_index.files(directory)
    remove(*(note for note in notes if clip_index.taken(directory, note.name).overlaps(period)))
    remove(*directory.path.glob(f"{clip_index.FOLDER}/.*"))


def _erase_sent(directory: RobotDirectory, period: Period, *, is_visit: bool) -> bool:
    """A visit leaves the owner's record of what was sent, less the words in those days' clips."""
    since = period.since and period.since.replace(microsecond=0)  # as the entries' times are
    period, lines = Period(since=since, until=period.until), []
    holds, spared = restrictions.read(directory).holds, False
    for entry in door.read_log(directory):
        time, content = datetime.fromisoformat(entry["time"]), entry["content"] or {}
        if content.get("lines"):
            day = date.fromisoformat(content["day"]) if content.get("dated") else UNKNOWN_DAY
            content["lines"] = [] if period.touches(day) else content["lines"]
        if not is_visit and period.holds(time):
            if not holds.cover(Period(since=time, until=time)):
                continue
            spared = True
        lines.append(json.dumps(entry).encode() + b"\n")
    remove(directory.sent)
    with suppress(OSError):  # a full disk must not stop an erasure
        write_atomically(directory.sent, b"".join(lines))
    return spared
