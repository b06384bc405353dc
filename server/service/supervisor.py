"""Start the server's parts, start them again when they die, and end them together."""

import logging
import os
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from covey.core.errors import InputError
from covey.core.system import processes
from covey.core.system.address import split
from covey.core.system.service_log import facts
from covey.server.fleet import LOCK, Fleet
from covey.server.service import monitor
from covey.server.signing import custody

SECRET_VARIABLE = "COVEY_LINK_SECRET"
_GRACE_S = {"coordinator": 12.0, "gateway": 3.0, "console": 3.0}  # a round can end first
_LONGEST_WAIT_S = 60.0
_log = logging.getLogger(__name__)


def serve(
    path: Path, stop: threading.Event, ready: Callable[[Fleet], None] = lambda _: None
) -> None:
    """Run the server of the fleet directory `path` until `stop` is set, as `covey serve` does.

    It starts the gateway, the coordinator and the console as processes, and restarts any that die.
    `ready` is called once all answer. Raises `InputError` if an address is taken or the fleet is
    already being served.

        serve(Path("my-fleet"), threading.Event(), ready=lambda fleet: print("up"))
    """
    fleet = Fleet(path)
    _ = fleet.authority, fleet.contract, fleet.store.keys("policies")
    custody.require_outside(fleet)
    _require_writable_mirror(fleet)
    with (
        processes.sole_owner(path / LOCK, "covey serve") as lock,
        socket.create_server(("127.0.0.1", 0), backlog=1024) as link,
    ):
        for name, address in fleet.settings.listeners.items():
            if problem := why_not_free(address):
                raise InputError(f"cannot listen on {address}: {problem}; set {name} in fleet.toml")
        environment = {SECRET_VARIABLE: secrets.token_hex(32), "FLWR_DATABASE": ":flwr-in-memory:"}
        parts = {
            "coordinator": (link.fileno(), [lock.fileno(), link.fileno()]),
            "gateway": (link.getsockname()[1], [lock.fileno()]),
        }
        if fleet.settings.console.enabled:
            fleet.settings.console.check_certificate(path)
            parts["console"] = 0, [lock.fileno()]

        def spawn(name: str) -> subprocess.Popen[bytes]:
            (argument, keep), module = parts[name], f"covey.server.service.{name}"
            return processes.spawn(module, path, argument, environment=environment, keep=keep)

        _supervise(fleet, list(parts), spawn, stop, ready)


def why_not_free(address: str) -> str | None:
    host, port = split(address)
    host = "0.0.0.0" if host == "::" and not socket.has_dualstack_ipv6() else host
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family, dualstack_ipv6=host == "::").close()
    except OSError as error:
        return str(error.strerror).partition(" (")[0].lower()
    return None


def _require_writable_mirror(fleet: Fleet) -> None:
    """Or the first sign of a sandbox that shuts it out would be a withdrawal that fails."""
    if (mirror := fleet.vault.mirror) is None:
        return
    nearest = next(
        path for path in (mirror, *mirror.absolute().parents) if os.access(path, os.F_OK)
    )
    is_away = nearest != mirror and os.access(nearest, os.X_OK)  # the vault deals with that
    if not (is_away or os.access(nearest, os.W_OK)):
        raise InputError(
            f"{mirror}: the server cannot write to the vault's mirror; give it to the server's "
            "user, and under systemd keep it out of /home, /root, /etc and /usr"
        )


def _supervise(
    fleet: Fleet,
    names: list[str],
    spawn: Callable[[str], subprocess.Popen[bytes]],
    stop: threading.Event,
    ready: Callable[[Fleet], None],
) -> None:
    running: dict[str, subprocess.Popen[bytes]] = {}
    started, waits_s = dict.fromkeys(_GRACE_S, -float("inf")), dict.fromkeys(_GRACE_S, 0.0)
    announced = False
    try:
        while not stop.wait(0.2 if running else 0.05):
            for name in names:
                age_s = time.monotonic() - started[name]
                if name in running and (status := running[name].poll()) is not None:
                    _log.error("a part ended", extra=facts(name=name, status=status))
                    processes.end(running.pop(name))
                    steady = age_s > _LONGEST_WAIT_S
                    waits_s[name] = 0 if steady else min(2 * waits_s[name] + 1, _LONGEST_WAIT_S)
                if name not in running and age_s > waits_s[name]:
                    running[name], started[name] = spawn(name), time.monotonic()
                    _log.info("a part started", extra=facts(name=name, pid=running[name].pid))
            if not announced and _all_answer(fleet):
                announced = True
                ready(fleet)
    finally:
        for name, grace_s in _GRACE_S.items():
            if name in running:
                processes.end(running[name], grace_s)
        _log.info("stopped")


def _all_answer(fleet: Fleet) -> bool:
    health = monitor.ask(fleet.settings.monitor) or {}
    return health.get("coordinator", False) and health.get("console", True)
