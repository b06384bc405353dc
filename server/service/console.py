"""The process that serves the console."""

import sys
import threading
from pathlib import Path

from covey.core.system import processes
from covey.server.console.serving import serving
from covey.server.fleet import Fleet


def _serve(fleet: Fleet, stop: threading.Event) -> None:
    with serving(fleet) as thread:
        while not stop.wait(1):
            if not thread.is_alive():
                raise RuntimeError("the console has stopped")


if __name__ == "__main__":
    processes.run_part("console", lambda stop: _serve(Fleet(Path(sys.argv[1])), stop))
