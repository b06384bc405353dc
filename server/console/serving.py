"""Run the console in a thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from covey.core.errors import InputError
from covey.core.system.address import split
from covey.core.system.files import empty_folder
from covey.server.console.app import console
from covey.server.fleet import Fleet


@contextmanager
def serving(fleet: Fleet) -> Iterator[threading.Thread]:
    """There is no access log, since addresses and queries name people."""
    settings = fleet.settings.console
    settings.check_certificate(fleet.path)
    empty_folder(fleet.scratch)  # of what a console that was killed has left
    host, port = split(settings.listen)
    server = uvicorn.Server(
        uvicorn.Config(
            console(fleet),
            host,
            port,
            ssl_certfile=settings.certificate and fleet.path / settings.certificate,
            ssl_keyfile=settings.key and fleet.path / settings.key,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
    )
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    while not server.started:
        if not thread.is_alive():
            raise InputError(f"cannot serve on {settings.listen}; see [console] in fleet.toml")
        time.sleep(0.01)
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
        empty_folder(fleet.scratch)
