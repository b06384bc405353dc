"""A server and robots as real processes on loopback."""

import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from covey.client.enrolment import enroll
from covey.client.robot import Robot
from covey.client.service import READY
from covey.client.status import status
from covey.client.uplink.remote import GatewayClient
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import SimulatedClock, SystemClock
from covey.core.system.files import write_atomically, write_toml
from covey.server import forecast, membership, runs, subjects
from covey.server.fleet import Fleet
from covey.server.founding import create_fleet
from covey.server.service import monitor
from covey.server.settings import FleetSettings, Retention
from covey.server.settings.console import Console
from covey.server.training.run_file import RunFile
from tests.support import episode, owner, toy_policy

COVEY = Path(sys.executable).with_name("covey")
_CONSENTED = datetime.now(UTC) - timedelta(days=70)  # before the oldest log of any test
_INHERITED = "PYTHONPATH", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE"
ALL_DAY = {"night": "00:00-24:00"}


def eventually(condition, *errors, seconds=300):
    """The limit only keeps a broken test from hanging."""
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        with suppress(*errors):
            if result := condition():
                return result
        time.sleep(0.05)
    pytest.fail(f"still {condition()!r}, at line {condition.__code__.co_firstlineno}")


def free_ports(count):
    """From below the range that the kernel hands out, so that no connection takes one meanwhile."""
    ports = []
    while len(ports) < count:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 20_000 + int.from_bytes(os.urandom(2)) % 12_000))
            ports += {port} - set(ports)
    return ports


def in_namespace(request):
    """Run this test again with only loopback and mounts of its own. True in that second run."""
    if os.environ.get("COVEY_TEST_NAMESPACE"):
        return True
    command = ["unshare", "-rmn", sys.executable, "-m", "pytest", "-q", request.node.nodeid]
    environment = os.environ | {"COVEY_TEST_NAMESPACE": "1"}
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    return False


def run_page(name, folder, **variables):
    """Run the `sh` blocks of a page of the manual, as they stand. Returns what they printed."""
    page = (Path(__file__).parents[1] / "docs" / name).read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    script = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environment |= {"PATH": f"{COVEY.parent}:{os.environ['PATH']}", "HOME": str(folder)}
    with (output := folder / "output.txt").open("w") as sink:
        done = subprocess.run(
            ["timeout", "1500", "bash", "-ec", script],
            cwd=folder,
            env=environment | variables,
            stdout=sink,
            stderr=sink,
        )
    assert done.returncode == 0, output.read_text()
    return output.read_text()


def raise_loopback():
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up


class Service:
    def __init__(self, log, *arguments, environment=None):
        self.log, self._command, self.process = log, [COVEY, *map(str, arguments)], None
        self._environment = os.environ | (environment or {})

    def start(self):
        with self.log.open("ab") as log:
            self.process = psutil.Popen(
                self._command, stdout=subprocess.DEVNULL, stderr=log, env=self._environment
            )
        return self

    def part(self, name):
        with suppress(psutil.Error):
            for child in self.process.children():
                if any(word.endswith(name) for word in child.cmdline()):
                    return child
        return None

    def end(self, number=signal.SIGKILL):
        """Returns the status, once every part has gone too."""
        parts = self.process.children(recursive=True)
        self.process.send_signal(number)
        code = self.process.wait(60)
        eventually(lambda: all(map(is_gone, parts)))
        self.process = None
        return code

    def close(self):
        if self.process and self.process.poll() is None:
            self.end()

    def events(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Cable:
    """A TCP relay to the server, which can be cut."""

    def __init__(self, port):
        self._port, self._open, self.is_cut = port, [], False
        self.sent, self.cut_after = 0, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, *, stay=False):
        self.is_cut = stay
        while self._open:
            with suppress(OSError, IndexError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut(stay=True)
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                self._open += near, far
                if self.is_cut:
                    self.cut(stay=True)
                for ends in (near, far, True), (far, near, False):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, upwards):
        with suppress(OSError), source:
            while data := source.recv(2**14):
                self.sent += len(data) * upwards
                if self.cut_after is not None and self.sent > self.cut_after:
                    self.cut_after = None
                    self.cut()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Live(ExitStack):
    def __init__(self, folder, policy=None, home=None, console=False, **settings):
        super().__init__()
        self.port, monitor_port, console_port = free_ports(3)
        settings = FleetSettings(
            name="live",
            hardware=("toy",),
            address=f"127.0.0.1:{self.port}",
            monitor=f"127.0.0.1:{monitor_port}",
            retention=Retention(clips_days=90),
            console=Console(enabled=console, listen=f"127.0.0.1:{console_port}"),
            **{"check_in_s": 0.5} | settings,
        )
        self.folder, self.robots, self.services = folder, [], {}
        self.fleet = create_fleet(
            (home or folder) / "fleet", settings, policy or toy_policy(), SystemClock()
        )
        self.callback(self.fleet.database.close)
        self.server = Service(folder / "serve.log", "serve", "--fleet", self.fleet.path)
        self.callback(self.server.close)

    def serve(self):
        self.server.start()
        eventually(lambda: self.health().get("coordinator"))
        return self

    def health(self):
        return monitor.ask(self.fleet.settings.monitor) or {}

    def cable(self):
        return self.enter_context(closing(Cable(self.port)))

    def invite(self, **options):
        name = f"robot-{len(self.robots)}"
        self.robots.append(None)
        return membership.invite(
            self.fleet, name, subjects=[name.replace("robot", "owner")], **options
        )

    def add_robot(self, *, home=None, episodes=0, **settings):
        token = self.invite()
        with closing((then := Fleet(self.fleet.path, SimulatedClock(_CONSENTED))).database):
            subjects.grant(then, token.robot.replace("robot", "owner"), list(Purpose))
        robot = enroll(token.text(), (home or self.folder) / token.robot)
        given = {
            "conditions": {"power_supply": "", "file_age_s": 1e6},
            "outbox": ALL_DAY,
        } | settings
        kept = robot.directory.settings
        write_toml(robot.directory.path / "robot.toml", kept.model_validate(dict(kept) | given))
        self.robots[-1] = robot = Robot(robot.directory.path, SystemClock())
        now = datetime.now(UTC)
        robot.episodes.record(
            *(episode([len(self.robots), n], started=now) for n in range(episodes))
        )
        self.set_conditions(robot)
        return robot

    def remote(self, robot):
        return self.enter_context(closing(GatewayClient.of(robot.directory)))

    def run_robot(self, robot, **environment):
        log, path = self.folder / f"{robot.name}.log", robot.directory.path
        self.services[robot.name] = service = Service(
            log, "robot", "run", "--dir", path, environment=environment
        )
        self.callback(service.close)
        return service.start()

    def set_conditions(self, robot, **changes):
        readings = READY.model_copy(update=changes)
        write_atomically(robot.directory.path / "conditions.json", readings.to_json())

    def says(self, robot, text):
        def said():
            now = status(robot.directory.path)
            return text in " ".join(now.reasons + now.problems)

        return eventually(said)

    def withdraw(self, robot, *purposes):
        subjects.withdraw(self.fleet, owner(robot), purposes)

    def train(self, **fields):
        return forecast.start(self.fleet, RunFile.model_validate({"episodes": 4} | fields)).id

    def run(self, number):
        return runs.find(self.fleet, number)

    def rounds(self, number):
        return self.run(number).summary()["rounds_done"]

    def finished(self, number):
        eventually(lambda: self.run(number).state not in runs.ACTIVE, seconds=240)
        return self.run(number)
