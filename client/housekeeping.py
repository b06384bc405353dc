"""One pass over a robot's logs: close, digest and expire its days, and import new bags."""

import logging
import shutil
import time
from datetime import UTC, date, datetime

from covey.client import retention
from covey.client.digest import Digester
from covey.client.directory import RobotDirectory
from covey.client.inbox import Inbox
from covey.client.notes import read_notes, write_notes
from covey.core.errors import InputError
from covey.core.package.reader import Package
from covey.core.package.writer import finish


def one_pass(directory: RobotDirectory, digester: Digester, now: datetime) -> bool:
    """True if a bag is still being written."""
    today, inbox, keep_days = (
        now.astimezone(UTC).date(),
        Inbox(directory),
        directory.settings.logs.keep_days,
    )
    for path in reversed(retention.days(directory)):  # today's events are the urgent ones
        notes, day = read_notes(path), date.fromisoformat(path.name)
        try:
            if final := day != today and not notes.done:
                finish(path)
                final = not Package(path).is_open
            digester.digest(path, day, now, final=final)
        except InputError as error:
            logging.getLogger(__name__).warning("skipped: %s", error)
            write_notes(path, read_notes(path).model_copy(update={"fault": str(error)}))
    retention.expire(directory, today, keep_days)
    waiting = inbox.take(now)
    for path, day in inbox.packages():
        notes = digester.digest(path, day, now, final=True)
        if (
            not (notes.held or notes.fault)
            or time.time() - path.stat().st_mtime > keep_days * 86_400
        ):
            shutil.rmtree(path)
    return waiting
