"""The process that imports, ingests and expires logs. It lasts while there is news in them."""

import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from covey.core.system import processes, service_log

_PASS_S, _LINGER_S = 2.0, 30.0


def _ingest(path: Path) -> None:
    processes.give_way()  # before any library makes a thread
    processes.die_with_parent()
    from covey.client.logs.housekeeping import one_pass
    from covey.client.logs.ingest import Ingester
    from covey.client.robot import Robot
    from covey.client.storage.ingest_progress import news
    from covey.core.system.clock import SystemClock

    service_log.start("ingester", private=True)
    robot, seen, changed_s = Robot(path, SystemClock()), None, time.monotonic()
    if robot.contract is None:
        return
    ingester = Ingester(robot.directory, robot.outbox, robot.contract)
    while time.monotonic() - changed_s < _LINGER_S:
        latest = news(robot.directory)
        if one_pass(robot.directory, ingester, datetime.now(UTC)) or latest != seen:
            seen, changed_s = latest, time.monotonic()
        time.sleep(_PASS_S)


if __name__ == "__main__":
    _ingest(Path(sys.argv[1]))
