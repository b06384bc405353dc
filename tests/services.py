"""Real PostgreSQL and SeaweedFS on loopback, from the programs that `make test-all` installs."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest

from tests.live import eventually, free_ports

# The Makefile fills it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey-development"


def program(name):
    if not (path := CACHE / "services" / name).exists():
        pytest.skip(f"{path} is missing; run make test-all")
    return path


@contextmanager
def running(command, log):
    with (
        log.open("wb") as file,
        subprocess.Popen(map(str, command), stdout=file, stderr=file) as child,
    ):
        try:
            yield child
        finally:
            child.send_signal(3 if "postgres" in str(command) else 9)


@contextmanager
def postgresql(folder):
    """Gives a function that makes an empty database. PostgreSQL will not run as root."""
    nobody = ["unshare", "--map-user=65534", "--map-group=65534"] * (os.geteuid() == 0)
    data, (port,) = folder / "postgresql", free_ports(1)
    setup = [*nobody, program("bin/initdb"), "-D", data, "-U", "covey", "-A", "trust", "-E", "UTF8"]
    subprocess.run(setup, check=True, capture_output=True)
    command = [
        *nobody,
        program("bin/postgres"),
        "-D",
        data,
        "-h",
        "127.0.0.1",
        "-p",
        port,
        "-k",
        "",
    ]
    server = f"postgresql://covey@127.0.0.1:{port}"

    def create():
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := 'fleet_' + secrets.token_hex(4))}")
        return f"{server}/{name}"

    with running([*command, "-N", 300], folder / "postgresql.log"):
        eventually(create, psycopg.OperationalError)
        yield create


@contextmanager
def seaweedfs(folder):
    """Gives a function that names an empty part of a bucket."""
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    (data := folder / "seaweedfs").mkdir()
    keys = {"accessKey": "covey", "secretKey": secrets.token_hex(16)}
    user = {"name": "covey", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (config := folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(8), strict=True))
    command = [
        *(program("bin/weed"), "server", "-s3", f"-dir={data}", f"-s3.config={config}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=100MiB"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with running(command, folder / "seaweedfs.log"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", keys["accessKey"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", keys["secretKey"])
        filer = f"http://127.0.0.1:{ports['filer.port']}/buckets/covey/"
        eventually(lambda: httpx.post(filer, trust_env=False).is_success, httpx.TransportError)
        bucket = S3Store("covey", endpoint=endpoint, client_options={"allow_http": True})
        eventually(lambda: bucket.put("ready", b"ready"), BaseError)
        yield lambda: f"s3://covey/{secrets.token_hex(4)}?endpoint={endpoint}"


@contextmanager
def started(folder):
    """Gives a function that returns the two settings of a new fleet."""
    with ExitStack() as stack:
        database, store = (
            stack.enter_context(service(folder)) for service in (postgresql, seaweedfs)
        )
        yield lambda: {"database": database(), "store": store()}
