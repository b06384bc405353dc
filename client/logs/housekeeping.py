"""One pass over a robot's logs: close, ingest and expire its days, and import new bags."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime
from pathlib import Path

from covey.client.directory import RobotDirectory
from covey.client.logs.inbox import Inbox
from covey.client.logs.ingest import Ingester
from covey.client.storage import retention, timekeeping
from covey.client.storage.ingest_progress import read_notes, write_notes
from covey.core.errors import InputError
from covey.core.package.finishing import finish


def one_pass(directory: RobotDirectory, ingester: Ingester, now: datetime) -> bool:
    """Process all the logs once. True if a bag is still being written."""
    today, inbox = now.astimezone(UTC).date(), Inbox(directory)
    keep_days = directory.settings.logs.keep_days
    counted = timekeeping.counted_time(directory, now).astimezone(UTC).date()
    retention.expire(directory, counted, keep_days)
    for path in reversed(retention.usable(directory)):  # today's events are the urgent ones
        with _noting_faults(path):
            day = date.fromisoformat(path.name)
            final = day != today and not read_notes(path).done and finish(path)
            ingester.ingest(path, day, now, final=final)
    waiting = inbox.take(now)
    for path, day in inbox.packages():
        with _noting_faults(path):
            ingester.ingest(path, day, now, final=True)
        notes = read_notes(path)
        if not (notes.held or notes.fault) or (counted - day).days >= keep_days:
            shutil.rmtree(path)
    return waiting


@contextmanager
def _noting_faults(package: Path) -> Iterator[None]:
    """A damaged file, or a user's detector, must not stop the other packages."""
    try:
        yield
    except Exception as error:
        fault = str(error) if isinstance(error, InputError | OSError) else repr(error)
        if (notes := read_notes(package)).fault != fault and package.exists():
            logging.getLogger(__name__).warning("%s: %s", package.name, fault)
            write_notes(package, notes.model_copy(update={"fault": fault}))
