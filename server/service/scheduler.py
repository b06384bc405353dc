"""The server's periodic tasks. Each works from what is stored, so a restart loses nothing."""

import time
from contextlib import suppress

from covey.server import erasures, rollout
from covey.server.alerts import notifications
from covey.server.backup import consent_recovery
from covey.server.clips import data_engine, uploads
from covey.server.fleet import Fleet
from covey.server.robots import versions
from covey.server.service import weekly_loop
from covey.server.signing import upkeep

_EXAMINING_S = 5.0


def expire_uploads(fleet: Fleet) -> None:
    uploads.expire(fleet.path)


def examine_clips(fleet: Fleet) -> None:
    """For a few seconds at a time, so that the other tasks have their turn."""
    if not (unexamined := data_engine.unexamined_clips(fleet)):
        return
    ends_s = time.monotonic() + _EXAMINING_S

    def briefly(label: str, done: int, total: int) -> None:
        if time.monotonic() > ends_s:
            raise TimeoutError

    with suppress(TimeoutError):
        data_engine.fit_new_clips(fleet, briefly, among=unexamined)


def judge_rollout(fleet: Fleet) -> None:
    rollout.advance(fleet)


def follow_schedule(fleet: Fleet) -> None:
    weekly_loop.follow(fleet)


ALL = (
    consent_recovery.settle,
    erasures.sweep,
    expire_uploads,
    upkeep.renew_or_warn,
    versions.alert_if_outdated,
    judge_rollout,
    follow_schedule,
    notifications.deliver,
    examine_clips,
)
